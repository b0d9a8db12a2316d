#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>

#include "runtime/channel/operation.hpp"

namespace checked_nccl {

/// Says which thread waits for an inner Work that has no future: the program's own, until the wait
/// is moved to a worker. Whoever is given the `Done` must wait, or pass it on to one. Thread-safe.
class MovableWait {
 public:
  using Done = Operation::Done;

  explicit MovableWait(bool moved) : moved_(moved) {}

  /// Keeps `done` for the program's thread, or gives it back for a worker. `work` must outlive it.
  [[nodiscard]] Done offer(c10d::Work& work, Done done) {
    const std::scoped_lock lock(mutex_);
    if (!moved_) {
      work_ = &work;
      offered_ = std::exchange(done, nullptr);
    }
    return done;
  }

  bool isOffered() const {
    const std::scoped_lock lock(mutex_);
    return offered_ != nullptr;
  }

  /// The calling thread is about to wait, unless the result is null. `end` follows.
  [[nodiscard]] Done begin() {
    const std::scoped_lock lock(mutex_);
    waiting_ = waiting_ || offered_ != nullptr;
    return std::exchange(offered_, nullptr);
  }

  void end() {
    const std::scoped_lock lock(mutex_);
    waiting_ = false;
  }

  /// Aborts a wait that has begun, whose thread has the `Done`. Gives that of any other.
  [[nodiscard]] Done move() {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(moved_, true) && waiting_) {
      work_->abort();
    }
    return std::exchange(offered_, nullptr);
  }

 private:
  mutable std::mutex mutex_;
  bool moved_;
  bool waiting_ = false;
  c10d::Work* work_ = nullptr;
  Done offered_;
};

}  // namespace checked_nccl
