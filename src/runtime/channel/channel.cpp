#include "runtime/channel/channel.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kSpin = 30us;
constexpr Time kSpinAcrossHosts = 200us;
constexpr int kBusyTurns = 300;  ///< A few microseconds.
constexpr Time kInterruptCheck = 125ms;

void pause() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

std::exception_ptr Channel::destroyedError() {
  return std::make_exception_ptr(std::runtime_error("checked_nccl: this group has been destroyed"));
}

bool& Channel::insideCallback() {
  thread_local bool inside = false;
  return inside;
}

Channel::Channel(std::shared_ptr<Job> job, Lane& lane, Time timeout)
    : job_(std::move(job)),
      members_(lane.spec().members),
      group_(lane.spec().group),
      lane_(&lane),
      backendTimeout_(timeout) {}

Channel::Lock Channel::enter() { return job_->enter(); }

void Channel::setTimeout(Time timeout) {
  const Lock lock = enter();
  backendTimeout_ = timeoutDropped_ ? kForever : timeout;
  if (lane_ != nullptr) {
    lane_->setTimeout(std::min(backendTimeout_, job_->settings().longestTimeout));
  }
}

void Channel::dropTimeout() {
  Lock lock = enter();
  timeoutDropped_ = true;
  lock.unlock();
  setTimeout(kForever);
}

Time Channel::timeout() {
  const Lock lock = enter();
  return backendTimeout_;
}

void Channel::setHooks(BackendHooks hooks) {
  const Lock lock = enter();
  hooks_ = std::move(hooks);
}

Time Channel::gatePatience() const {
  return job_->settings().launch == LaunchPolicy::Watch ? Time{} : kGatePatience;
}

bool Channel::hasFailed() {
  const Lock lock = enter();
  return failure_ != nullptr;
}

bool Channel::errorSeen() {
  const Lock lock = enter();
  return told_;
}

void Channel::raiseIfFailed() {
  Lock lock = enter();
  raiseIfOver(lock);
}

bool Channel::allChoseGpu() {
  const Lock lock = enter();
  return lane_ != nullptr && lane_->allChoseGpu();
}

void Channel::extendTimeout(Time extra) {
  const Lock lock = enter();
  if (lane_ != nullptr) {
    lane_->extendTimeout(extra);
  }
}

void Channel::raiseIfReported(const Operation& operation) {
  Lock lock = enter();
  if (operation.report_) {
    raise(lock, operation.report_);
  }
}

void Channel::raiseIfOver(Lock& lock) {
  if (failure_) {
    raise(lock, failure_);
  }
  if (lane_ == nullptr) {
    std::rethrow_exception(destroyedError());
  }
}

void Channel::raiseIfClosing(Lock& lock) {
  raiseIfOver(lock);
  if (lane_->closing()) {
    std::rethrow_exception(destroyedError());
  }
}

CallId Channel::post(Lock& lock, CallPtr call, std::optional<Time> timeout,
                     const OperationPtr& operation) {
  raiseIfClosing(lock);
  const CallId callId = Node::nextCallId(*lane_, *call);
  job_->callers_.insert(threadId());
  job_->hurriedUntil_.reset();
  if (operation) {
    operation->callId_ = callId;
    operation->thread_ = threadId();
    open_.emplace(callId, operation);
  }
  if (!callId.transfer) {
    collectives_.push({callId.number, operation});
  }
  if (timeout) {
    timeout = std::min(*timeout, job_->settings().longestTimeout);
  }
  if (!job_->node_.post(*lane_, std::move(call), monotonicNow(), timeout)) {
    reportDue_ = true;
  }
  return callId;
}

void Channel::poll(Lock& lock, bool listen) {
  if (lane_ != nullptr) {
    lane_->poll(monotonicNow(), listen);
  }
  job_->dispatch(lock, this);
  launchReady(lock);
}

void Channel::submit(CallPtr call, const OperationPtr& operation, LaunchPolicy policy,
                     std::optional<Time> timeout) {
  Lock lock = enter();
  const CallId callId = post(lock, std::move(call), timeout, operation);
  if (policy != LaunchPolicy::Defer && !callId.transfer) {
    gate(lock, callId, policy == LaunchPolicy::Gate ? kGatePatience : Time{});
  }
  poll(lock, true);
}

OperationPtr Channel::submit(CallPtr call, Attempt& attempt, LaunchPolicy policy, bool blocking,
                             std::optional<Time> timeout) {
  Lock lock = enter();
  const CallId callId = post(lock, std::move(call), timeout, nullptr);
  if (policy != LaunchPolicy::Defer) {
    gate(lock, callId, policy == LaunchPolicy::Gate ? kGatePatience : Time{});
  } else if (blocking) {
    spin(lock, callId);
  } else {
    poll(lock, false);
  }
  const auto sound = [&] { return lane_ != nullptr && !failure_; };
  const bool launched = sound() && !launching_ && collectives_.front().seq == callId.number &&
                        callId.number < std::max(agreed_, released_);
  if (launched) {
    bool over = false;
    launching_ = true;
    collectives_.pop_front();
    attemptUnlocked(lock, [&] { over = attempt.launch(); });
    if (over && blocking) {
      spin(lock, callId);
    }
    if (over && sound() && callId.number < agreed_) {
      launching_ = false;
      job_->node_.finish(callId, monotonicNow());
      changed_.notify_all();
      launchReady(lock);
      return nullptr;
    }
  }
  lock.unlock();
  OperationPtr operation = attempt.keep();
  lock.lock();
  adopt(lock, callId, operation, launched);
  poll(lock, true);
  return operation;
}

/// Follows a collective that was posted without an operation, and catches up on what it has missed.
void Channel::adopt(Lock& lock, const CallId& callId, const OperationPtr& operation,
                    bool launched) {
  operation->callId_ = callId;
  operation->thread_ = threadId();
  operation->matched_ = callId.number < agreed_;
  open_.emplace(callId, operation);
  if (lane_ == nullptr || lane_->isOver(callId)) {
    ended(callId, failure_);
  } else if (!launched) {
    std::ranges::lower_bound(collectives_, callId.number, {}, &Queued::seq)->operation = operation;
  }
  if (launched) {
    launch(lock, operation);
  }
}

void Channel::gate(Lock& lock, const CallId& callId, Time patience) {
  const auto decided = [&] { return failure_ || lane_ == nullptr || callId.number < agreed_; };
  if (patience == Time{} || released_ > agreed_) {
    poll(lock, false);
  }
  // Without the board, each of two differing calls could be launched unseen by the other.
  const auto sighted = [&] { return decided() || lane_->agreement().attached(); };
  if (patience == Time{} && released_ <= agreed_ && !sighted()) {
    await(lock, callId, kGatePatience, false, sighted);
  }
  // A gate that has given way stays open until the peers have caught up.
  if (patience == kForever || (patience != Time{} && released_ <= agreed_)) {
    try {
      await(lock, callId, patience, patience == kForever, decided);
    } catch (const std::exception&) {
      leaveLine(callId);
      throw;
    }
  }
  if (!decided() && lane_->ruledOut(callId.number)) {
    await(lock, callId, kForever, false, decided);
  }
  if (failure_) {
    raise(lock, failure_);
  }
  released_ = std::max(released_, callId.number + 1);
  launchReady(lock);
}

/// Takes a collective that will not be launched out of the line of those that are to be.
void Channel::leaveLine(const CallId& callId) {
  const auto queued = std::ranges::lower_bound(collectives_, callId.number, {}, &Queued::seq);
  if (!callId.transfer && queued != collectives_.end() && queued->seq == callId.number) {
    collectives_.erase(queued);
  }
}

/// Peers that are in step vote within microseconds, which is less than it takes to be woken.
void Channel::spin(Lock& lock, const CallId& callId) {
  const auto open = [&] { return lane_ != nullptr && !failure_ && callId.number >= agreed_; };
  if (callId.transfer || !open()) {
    return;
  }
  const Agreement& agreement = lane_->agreement();
  for (int turn = 0; turn < kBusyTurns && agreement.oneHost() && !agreement.ready(); ++turn) {
    pause();
  }
  const Time patience = agreement.oneHost() ? kSpin : kSpinAcrossHosts;
  poll(lock, false);
  // The peer, or the monitor that brings its vote, may need this very core.
  for (const Time end = open() ? monotonicNow() + patience : Time{};
       open() && monotonicNow() < end;) {
    attemptUnlocked(lock, std::this_thread::yield);
    poll(lock, false);
  }
}

bool Channel::await(Lock& lock, const CallId& callId, Time limit, bool interruptible,
                    FunctionRef<bool()> done) {
  const auto step = [&](bool listen) {
    poll(lock, listen);
    return done();
  };
  if (done()) {
    return true;
  }
  spin(lock, callId);
  if (done()) {
    return true;
  }
  const Time start = monotonicNow();
  const std::uint64_t handle = job_->node_.beginWait(threadId(), callId, limit != kForever, start);
  job_->waitingCallbacks_ += insideCallback() ? 1 : 0;
  std::exception_ptr interrupt;
  Time nextCheck = start + kInterruptCheck;
  for (Time now = start; !interrupt && !step(true) && now < start + limit; now = monotonicNow()) {
    if (now < nextCheck) {
      ++sleepers_;
      changed_.wait_for(lock, std::min(nextCheck, start + limit) - now);
      --sleepers_;
      continue;
    }
    nextCheck = now + kInterruptCheck;
    if (interruptible) {
      interrupt = attemptUnlocked(lock, [] { interpreter().checkInterrupt(); });
    }
  }
  job_->waitingCallbacks_ -= insideCallback() ? 1 : 0;
  job_->node_.endWait(handle);
  if (interrupt) {
    std::rethrow_exception(interrupt);
  }
  return done();
}

bool Channel::wait(Operation& operation, std::optional<Time> limit) {
  if (operation.ended() && !operation.error()) {
    return true;
  }
  Lock lock = enter();
  if (!await(lock, operation.callId_, limit.value_or(kForever), true,
             [&] { return operation.ended(); })) {
    return false;
  }
  if (operation.report_) {
    raise(lock, operation.report_);
  }
  if (operation.error_) {
    std::rethrow_exception(operation.error_);
  }
  return true;
}

void Channel::awaitOwnCalls() {
  Lock lock = enter();
  const auto own = [&](const auto& entry) {
    return !entry.first.transfer && entry.second->thread_ == threadId();
  };
  for (auto open = std::ranges::find_if(open_, own); open != open_.end();
       open = std::ranges::find_if(open_, own)) {
    const CallId callId = open->first;
    await(lock, callId, kForever, true, [&] { return !open_.contains(callId); });
  }
}

void Channel::matched(const CallId& callId, Rank sender) {
  if (!callId.transfer) {
    agreed_ = callId.number + 1;
  }
  if (const auto found = open_.find(callId); found != open_.end()) {
    Operation& operation = *found->second;
    operation.matched_ = true;
    operation.sender_ = sender;
    if (callId.transfer) {
      transfers_.push_back(found->second);
    } else if (operation.returned_ && !operation.error_ && conclude(operation)) {
      settleLater(std::move(open_.extract(found).mapped()));
    }
  } else if (callId.transfer && findOnGpu(callId) == nullptr) {
    job_->node_.finish(callId, monotonicNow());
  }
  changed_.notify_all();
}

/// Ends an operation that is agreed and has run. Returns false if `cleared` is to do that.
bool Channel::conclude(Operation& operation) {
  if (operation.summary_) {
    job_->node_.audit(operation.callId_, std::move(operation.summary_), monotonicNow());
    return false;
  }
  job_->node_.finish(operation.callId_, monotonicNow());
  return true;
}

void Channel::cleared(const CallId& callId) {
  checkingValues_.erase(callId);
  if (auto entry = open_.extract(callId)) {
    job_->node_.finish(callId, monotonicNow());
    settleLater(std::move(entry.mapped()));
  }
  changed_.notify_all();
}

}  // namespace checked_nccl
