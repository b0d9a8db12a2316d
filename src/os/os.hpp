#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "core/base/types.hpp"

namespace checked_nccl {

Time monotonicNow();
Time sinceEpoch();
std::int64_t threadId();
void sleepFor(Time duration);

/// Lets another thread have this core.
void yieldCore();

/// One turn of a loop that spins.
void relaxCore();

struct SystemCall {
  long number = -1;  ///< -1 if the thread is in none, or that cannot be read.
  std::array<std::uintptr_t, 4> arguments{};
};

/// The one in which a thread of this process is blocked.
SystemCall systemCallOf(std::int64_t thread);

/// The address of the lock or condition on which a thread of this process is asleep. 0 unless the
/// sleep has no time limit, and only another thread of this process can end it.
std::uintptr_t sleepAddress(std::int64_t thread);

/// Writes a line to stderr in one piece, so that ranks that share a terminal do not interleave.
void printLine(const std::string& text);

// Where notices and reports go: to stderr, and to the program's logging if it has any.

/// Each method returns within a few seconds, whatever the program does. None is for the monitor.
class Log {
 public:
  /// The one in force, which must live as long as the process.
  static std::atomic<Log*>& current() {
    static std::atomic<Log*> log = new Log;
    return log;
  }

  virtual ~Log() = default;

  /// Prints the text. Unless it is `fresh`, `keep` has had it before.
  virtual void show(const std::string& text, bool /*isError*/, bool /*fresh*/) { printLine(text); }
  /// Passes it to all that does not print, and has not been `shown` it.
  virtual void keep(const std::string& /*text*/, bool /*isError*/, bool /*shown*/) {}
};

}  // namespace checked_nccl
