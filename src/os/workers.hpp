#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "core/base/types.hpp"

namespace checked_nccl {

/// Runs what the monitor must not: launches, the program's callbacks, and waits on the inner
/// backend. Any of these may block on another, so a task never queues behind a busy thread.
/// Threads end when they have been idle for a while.
class Workers {
 public:
  static Workers& instance();

  void run(std::function<void()> task);

  /// Waits until no task is running, or for `limit`.
  void awaitIdle(Time limit);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  std::deque<std::function<void()>> tasks_;
  std::size_t threads_ = 0;
  std::size_t busy_ = 0;
};

/// Runs tasks one after another on the workers, so that many waits take only one thread.
class Strand : public std::enable_shared_from_this<Strand> {
 public:
  void run(std::function<void()> task);

 private:
  void drain();

  std::mutex mutex_;
  std::deque<std::function<void()>> tasks_;
  bool draining_ = false;
};

}  // namespace checked_nccl
