#include "os/thread_states.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/base/text.hpp"
#include "os/os.hpp"

namespace checked_nccl {
namespace {

constexpr std::array kNames = {"pt_gloo_runloop", "pt_thread_pool", "TP_UV_loop"};

std::string nameOf(std::int64_t thread) {
  std::string name;
  std::ifstream(cat("/proc/self/task/", thread, "/comm")) >> name;
  return name;
}

/// 0 if it cannot be read.
std::uintptr_t wordAt(std::uintptr_t address) {
  std::uintptr_t word = 0;
  return copyFrom(address, &word, sizeof word) ? word : 0;
}

}  // namespace

bool copyFrom(std::uintptr_t address, void* copy, std::size_t size) {
  const iovec to{copy, size};
  const iovec from{reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
  return std::cmp_equal(::process_vm_readv(::getpid(), &to, 1, &from, 1, 0), size);
}

std::vector<std::int64_t> threadIds() {
  std::vector<std::int64_t> ids;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end;
       !error && task != end; task.increment(error)) {
    ids.push_back(std::stoll(task->path().filename()));
  }
  return error ? std::vector<std::int64_t>{} : ids;
}

std::vector<ThreadState> callbackThreads() {
  std::vector<ThreadState> working;
  for (const std::int64_t id : threadIds()) {
    const std::string name = nameOf(id);
    if (std::ranges::count(kNames, name) != 0 && sleepAddress(id) == 0 &&
        std::ifstream(cat("/proc/self/task/", id, "/syscall"))) {
      working.push_back({.id = id, .gloo = name == kNames.front()});
    }
  }
  return working;
}

bool isCallbackThread() {
  thread_local const bool known = std::ranges::count(kNames, nameOf(threadId())) != 0;
  return known;
}

void addCallbackThreads(ThreadSample& sample, const std::vector<ThreadState>& working) {
  for (const ThreadState& thread : working) {
    const auto known = std::ranges::find(sample.threads, thread.id, &ThreadState::id);
    if (known == sample.threads.end()) {
      sample.threads.push_back(thread);
    } else if (known->stack.empty()) {
      *known = thread;
    }
  }
}

// Each library can have its own table of virtual functions for a type, so this goes by the name.
// An object starts with a pointer into that table, just after the address of its type_info, whose
// second word points to the name.
bool liesWithin(std::uintptr_t address, const std::type_info& type, std::size_t size) {
  constexpr std::size_t kWord = sizeof(std::uintptr_t);
  const std::string_view wanted(type.name());
  std::string name(wanted.size() + 1, '?');
  for (std::uintptr_t start = address / kWord * kWord; address - start < size; start -= kWord) {
    const std::uintptr_t text = wordAt(wordAt(wordAt(start) - kWord) + kWord);
    if (copyFrom(text, name.data(), name.size()) && name.back() == '\0' &&
        name.starts_with(wanted)) {
      return true;
    }
  }
  return false;
}

}  // namespace checked_nccl
