#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "core/base/types.hpp"

namespace checked_nccl {

/// Runs what the monitor must not: launches, the program's callbacks, and waits on the inner
/// backend. Any of these may block on another, so a task never queues behind a busy thread.
/// Threads end when they have been idle for a while.
class Workers {
 public:
  static Workers& instance();

  /// If no thread can be started, the task waits for `shortage` to try again.
  void run(std::function<void()> task);
  void runAfter(Time delay, std::function<void()> task);

  /// Why some task has no thread to run on, or nothing.
  std::string shortage();

  /// Waits until no task is running, or for `limit`.
  void awaitIdle(Time limit);

 private:
  std::string startThreads();
  void serve();

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::deque<std::function<void()>> tasks_;
  std::size_t threads_ = 0;
  std::size_t busy_ = 0;
};

}  // namespace checked_nccl
