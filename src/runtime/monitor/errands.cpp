#include "runtime/monitor/errands.hpp"

#include <algorithm>
#include <utility>

#include "os/workers.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

void Errands::run(std::function<void()> task, Time limit) {
  {
    const std::scoped_lock lock(state_->mutex);
    ++state_->running;
    state_->deadline = std::max(state_->deadline, monotonicNow() + limit);
  }
  Workers::instance().run([state = state_, task = std::move(task)] {
    task();
    const std::scoped_lock lock(state->mutex);
    --state->running;
    state->changed.notify_all();
  });
}

bool Errands::pending(Time now) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->running != 0 && now < state_->deadline;
}

void Errands::await() const {
  std::unique_lock lock(state_->mutex);
  state_->changed.wait_for(lock, state_->deadline - monotonicNow(),
                           [&] { return state_->running == 0; });
}

}  // namespace checked_nccl
