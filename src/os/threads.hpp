#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "core/base/types.hpp"
#include "os/os.hpp"

namespace checked_nccl {

/// Starts every thread of the checker's. The program's signals must interrupt the program's
/// threads, so the new one takes none. Throws std::system_error.
std::thread startThread(const char* name, std::function<void()> body);

/// What a task does. Each kind has threads of its own, so that no task is queued behind one that
/// waits for it.
enum class Task : std::uint8_t {
  Output,    ///< Writes to stderr, a file or `checked-nccl status`.
  Python,    ///< Takes the interpreter's lock, and may run the program's handlers.
  Launch,    ///< Hands deferred calls to an inner backend.
  Wait,      ///< Waits for an inner Work that ends by itself.
  Callback,  ///< Completes futures, which runs the program's callbacks.
  Gpu,       ///< Polls a GPU, or connects, dumps or aborts a backend.
};

/// The workers, which run what the monitor must not.
///
/// Each kind of task has enough threads from the job's start for a correct job to finish. More are
/// started so that a task which blocks delays no other, and end when they are idle. If that is
/// refused, tasks queue.
class Threads {
 public:
  struct Share {
    std::size_t reserved;
    std::size_t eager;  ///< Beyond this many, one is added for each tick with no progress.
  };
  /// By `Task`.
  static constexpr auto kShares =
      std::to_array<Share>({{2, 8}, {2, 8}, {1, 8}, {1, 8}, {2, 64}, {1, SIZE_MAX}});

  /// Starts the reserved threads, and keeps them while the result is held. Throws if it cannot.
  static std::shared_ptr<void> reserve();

  /// Before `reserve`, the calling thread runs the task if no other can be started.
  static void run(Task kind, std::function<void()> task);

  struct Trouble {
    std::string shortage;   ///< Why a task has been without a thread since the last tick.
    std::string exception;  ///< What a task has thrown since then.
  };
  static Trouble tick();

  /// Waits until no task is running, or for `limit`.
  static void awaitIdle(Time limit);
};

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
