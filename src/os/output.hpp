#pragma once

// Where notices and reports go: to stderr, and to the program's logging if it has any.

#include <atomic>

#include "os/os.hpp"

namespace checked_nccl {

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
