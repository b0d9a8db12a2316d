#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "os/os.hpp"
#include "os/threads.hpp"

namespace checked_nccl {

/// Runs tasks one after another on the workers. They may hang, so nobody waits for them without a
/// limit. Thread-safe, and its tasks may outlive it.
class SerialQueue {
 public:
  explicit SerialQueue(Task kind) : kind_(kind) {}

  /// `await` and `pending` give up on the task `maxWait` from now.
  void run(std::function<void()> task, Time maxWait = {}) {
    std::unique_lock lock(state_->mutex);
    state_->tasks.push_back(std::move(task));
    state_->deadline = std::max(state_->deadline, monotonicNow() + maxWait);
    if (!std::exchange(state_->draining, true)) {
      lock.unlock();
      Threads::run(kind_, [state = state_] { drain(*state); });
    }
  }

  bool pending() const {
    const std::scoped_lock lock(state_->mutex);
    return state_->draining && monotonicNow() < state_->deadline;
  }

  void await() const {
    while (pending()) {
      sleepFor(std::chrono::microseconds(500));
    }
  }

 private:
  struct State {
    std::mutex mutex;
    std::deque<std::function<void()>> tasks;
    bool draining = false;
    Time deadline{};
  };

  static void drain(State& state) {
    for (std::unique_lock lock(state.mutex); (state.draining = !state.tasks.empty()); lock.lock()) {
      const std::function<void()> task = std::move(state.tasks.front());
      state.tasks.pop_front();
      lock.unlock();
      task();
    }
  }

  const Task kind_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace checked_nccl
