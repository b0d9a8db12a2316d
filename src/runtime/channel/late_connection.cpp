#include "runtime/channel/late_connection.hpp"

#include <optional>
#include <utility>

#include "os/exit_handler.hpp"
#include "os/workers.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"

namespace checked_nccl {

void LateConnection::start() {
  const std::scoped_lock lock(mutex_);
  if (stage_ != Stage::Idle) {
    return;
  }
  stage_ = Stage::Running;
  Workers::instance().run([self = shared_from_this(), connect = std::exchange(connect_, nullptr),
                           busy = process_exit::skipTeardown()]() mutable {
    std::unique_lock own(self->mutex_);
    self->error_ = attemptUnlocked(own, connect);
    busy.reset();
    self->stage_ = Stage::Over;
    self->changed_.notify_all();
  });
}

bool LateConnection::decline() {
  const bool wanted = usesGpu_();
  std::function<void()> unused;
  const std::scoped_lock lock(mutex_);
  if (stage_ == Stage::Idle && !wanted) {
    stage_ = Stage::Declined;
    unused = std::exchange(connect_, nullptr);
  }
  return stage_ == Stage::Declined;
}

bool LateConnection::connected() const {
  const std::scoped_lock lock(mutex_);
  return stage_ == Stage::Over && !error_;
}

bool LateConnection::await(FunctionRef<bool()> hopeless) {
  using namespace std::chrono_literals;
  constexpr Time kLookAgain = 50ms;
  constexpr Time kGrace = 3s;  // A member that has connected can leave before this one has.
  std::optional<Time> deadline;
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kLookAgain, [&] { return stage_ == Stage::Over; })) {
    lock.unlock();
    if (!deadline && hopeless()) {
      deadline = monotonicNow() + kGrace;
    }
    if (deadline && monotonicNow() >= *deadline) {
      return false;
    }
    lock.lock();
  }
  if (error_) {
    std::rethrow_exception(error_);
  }
  return true;
}

}  // namespace checked_nccl
