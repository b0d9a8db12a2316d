#pragma once

#include <exception>
#include <mutex>
#include <string>

namespace checked_nccl {

/// Runs `work` without the lock, and returns what it threw.
template <typename Work>
std::exception_ptr attemptUnlocked(std::unique_lock<std::mutex>& lock, const Work& work) {
  std::exception_ptr error;
  lock.unlock();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  return error;
}

/// Of the error's message. For one from Python this takes the GIL, so no lock may be held.
inline std::string firstLine(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    const std::string text = caught.what();
    return text.empty() ? "(no message)" : text.substr(0, text.find('\n'));
  }
}

}  // namespace checked_nccl
