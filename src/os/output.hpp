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

  /// Passes the text to all that does not print on the terminal.
  virtual void keep(const std::string& /*text*/, bool /*isError*/) {}

  /// Prints it.
  virtual void show(const std::string& text, bool /*isError*/) { printLine(text); }
};

/// For a notice, or a warning that is no report.
inline void say(const std::string& text) {
  Log& log = *Log::current();
  log.show(text, false);
  log.keep(text, false);
}

}  // namespace checked_nccl
