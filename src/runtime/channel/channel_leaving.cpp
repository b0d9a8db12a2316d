// How a rank leaves a lane without leaving its peers a partial result.

#include <algorithm>
#include <utility>

#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

/// With the farewell, this keeps leaving after an error within 2 s.
constexpr Time kHurriedDrain = std::chrono::milliseconds(700);

}  // namespace

/// A callback can make further calls, so the lane cannot be declared closed before those have run.
void Channel::awaitCallbacks(Lock& lock) {
  while (!failure_ && !insideCallback() && lane_ != nullptr) {
    const auto found = std::ranges::find_if(open_, [](const auto& entry) {
      return !entry.first.transfer && !entry.second->future().empty();
    });
    if (found != open_.end()) {
      const CallId callId = found->first;
      await(lock, callId, kForever, true, [&] { return failure_ || !open_.contains(callId); });
    } else if (settling_ == 0 || !changed_.wait_for(lock, lane_->spec().timeout,
                                                    [&] { return settling_ == 0 || failure_; })) {
      return;
    }
  }
}

void Channel::drain(Lock& lock, bool inError) {
  std::optional<Time> deadline;
  while (lane_ != nullptr) {
    const Time now = monotonicNow();
    if ((inError || failure_) && !deadline) {
      deadline = job_->hurriedUntil_ = job_->hurriedUntil_.value_or(now + kHurriedDrain);
    }
    const std::optional<CallId> callId = lane_->firstUnfinished(inError);
    if ((!callId && !lane_->owesWarnings()) || (deadline && now >= *deadline)) {
      return;
    }
    if (!callId) {
      changed_.wait_for(lock, Node::kTick);
      continue;
    }
    const bool hadFailed = failure_ != nullptr;
    await(lock, *callId, deadline ? *deadline - now : kForever, true, [&] {
      return lane_ == nullptr || lane_->firstUnfinished(inError) != callId ||
             (failure_ && !hadFailed);
    });
  }
}

Channel::Closed Channel::close(const std::optional<Raised>& raised, Stack at) {
  if (job_->inherited()) {
    return {.backendBusy = true};
  }
  const bool connecting = !connectBeforeLeaving(raised.has_value());
  Lock lock(job_->mutex_);
  if (!raised) {
    awaitCallbacks(lock);
  }
  if (lane_ != nullptr) {
    if (raised) {
      job_->node_.noteRaised(raised);
    }
    lane_->beginClose(std::move(at), monotonicNow());
    for (const OnGpu& entry : onGpu_) {
      if (entry.launch == 0) {  // Its batch was never ended, so it will never run.
        job_->node_.finish(entry.callId, monotonicNow());
      }
    }
    drain(lock, raised.has_value());
  }
  Closed closed{.failed = failure_ != nullptr,
                .backendBusy = inFlight_ != 0 || !onGpu_.empty() || connecting};
  if (lane_ == nullptr) {
    return closed;
  }
  failLaterLaunches(monotonicNow());
  markReadyToAbort(monotonicNow(), true);
  closed.aborting = aborting_;
  const Id id = std::exchange(lane_, nullptr)->spec().id;
  while (!open_.empty()) {
    ended(CallId(open_.begin()->first), failure_);
  }
  collectives_.clear();
  job_->node_.close(id);
  if (failure_ && !job_->reporter_.delivered(failure_)) {
    closed.unseen = ownCallFailed_ && !raised ? failure_ : nullptr;
    deliver(lock, failure_);
    lock.unlock();
    job_->reporter_.print(failure_);
    lock.lock();
  }
  onGpu_.clear();
  const std::pair unused(std::exchange(hooks_, {}), std::exchange(connection_, nullptr));
  job_->forget(lock, id);
  return closed;
}

}  // namespace checked_nccl
