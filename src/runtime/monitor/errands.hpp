#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "core/base/types.hpp"

namespace checked_nccl {

/// Work on spare threads that should be over before a backend is aborted or the process ends, but
/// that may hang. Thread-safe, and calls nothing under its lock.
class Errands {
 public:
  /// The task is waited for until `limit` from now.
  void run(std::function<void()> task, Time limit);

  bool pending(Time now) const;
  void await() const;

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    int running = 0;
    Time deadline{};
  };

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace checked_nccl
