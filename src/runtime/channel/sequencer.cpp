#include "runtime/channel/sequencer.hpp"

#include <boost/scope/defer.hpp>

namespace checked_nccl {

std::exception_ptr Sequencer::destroyedError() {
  return std::make_exception_ptr(std::runtime_error("checked_nccl: this group has been destroyed"));
}

void Sequencer::raise(Lock& lock, const ReportPtr& report) {
  if (enforcer_ != nullptr && report) {
    enforcer_->raise(lock, report);
  }
}

void Sequencer::raiseIfOver(Lock& lock) {
  raise(lock, failure_);
  if (enforcer_ != nullptr && lane_ == nullptr) {
    std::rethrow_exception(destroyedError());
  }
}

void Sequencer::raiseIfClosing(Lock& lock) {
  raiseIfOver(lock);
  if (enforcer_ != nullptr && lane_->closing()) {
    std::rethrow_exception(destroyedError());
  }
}

void Sequencer::raiseAfterLaunch(Lock& lock, const std::exception_ptr& error, bool inDoubt) {
  monitor_.dispatch();
  if (failure_ && (error || inDoubt)) {
    raise(lock, failure_);
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

[[gnu::hot]] std::optional<CallId> Sequencer::submit(Lock& lock, const StepCall& call,
                                                     std::optional<Time> timeout) {
  if (!healthy() || lane_->closing()) [[unlikely]] {
    raiseIfClosing(lock);
    return std::nullopt;
  }
  const CallId id = lane_->nextId(*call);
  monitor_.noteCall(id, *call);
  if (timeout) {
    timeout = std::min(*timeout, monitor_.settings().longestTimeout);
  }
  const Time now = monotonicNow();
  reportDue_ = !monitor_.node().submit(*lane_, call, now, timeout) || reportDue_;
  if (id.p2p) [[unlikely]] {
    return id;
  }
  if (enforcer_ != nullptr) {
    order_.add(id.number);
  }
  const bool predicted = lane_->collectives().at(id.number).predicted;
  if (predicted) {
    order_.notePredicted(id.number);
  }
  if (!predicted || lane_->agreement().wantsPoll()) {
    lane_->poll(now, false);  // The last rank to come has its result at once.
    monitor_.dispatch(&owner_);
  }
  return id;
}

[[gnu::hot]] void Sequencer::finish(const CallId& id) {
  if (lane_ != nullptr) {
    monitor_.node().finish(*lane_, id, monotonicNow());
  }
}

[[gnu::hot]] void Sequencer::gate(Lock& lock, const CallId& id, Hold hold) {
  if (!healthy() || !order_.isAgreedOrPredicted(id.number)) {
    gate_.pass(lock, id, hold);
  }
  launchReady(lock);
}

[[gnu::hot]] bool Sequencer::holdOrDefer(Lock& lock, const CallId& id, bool blocking) {
  if (enforcer_ == nullptr || id.p2p) {
    return enforcer_ == nullptr;
  }
  // A caller that is about to wait gains nothing at a gate. And its signal handlers would run
  // between the gate and that wait, before the result is there.
  if (policy_.launch != LaunchPolicy::Defer && !(policy_.predicts() && blocking)) {
    gate(lock, id, usualHold());
  } else {
    if (blocking && !order_.isAgreedOrPredicted(id.number)) {
      spin(lock, id);
    }
    launchReady(lock);
  }
  return healthy() && order_.isNext(id.number) && order_.isAllowed(id.number);
}

void Sequencer::hold(Lock& lock, const CallId& id, Hold hold) {
  if (enforcer_ == nullptr) {
    return;
  }
  if (!id.p2p) {
    gate(lock, id, hold);
    if (!order_.isNext(id.number)) {
      await(lock, id, kForever, false, [&] { return !healthy() || order_.isNext(id.number); });
    }
  } else {
    // It waits for the other end's monitor, never for its program. If that end is made by then, the
    // two are compared before this launch, and else before that one.
    if (hold != Hold::ForBoard && !reportDue_) {
      await(lock, id, kGateTimeout, false,
            [&] { return !healthy() || lane_->matcher().mayLaunch(id.number); });
    }
    await(lock, id, kForever, false,
          [&] { return !healthy() || !(reportDue_ || lane_->matcher().isStopped(id.number)); });
  }
  raiseIfOver(lock);
}

std::exception_ptr Sequencer::waitInBackend(Lock& lock, const CallId& id, bool bounded,
                                            FunctionRef<void()> work) {
  OwnStatus& own = monitor_.node().own();
  const std::uint64_t wait = own.beginWait(threadId(), id, bounded, monotonicNow());
  std::exception_ptr error = lock.without(work);
  own.endWait(wait);
  return error;
}

void Sequencer::poll(Lock& lock, bool listen) {
  if (lane_ != nullptr && lane_->collectives().agreed() < lane_->collectives().next()) {
    lane_->poll(monotonicNow(), listen);
  }
  monitor_.dispatch(&owner_);
  launchReady(lock);
}

/// Peers that are in step vote within microseconds, which is less than it takes to be woken.
void Sequencer::spin(Lock& lock, const CallId& id) {
  using namespace std::chrono_literals;
  constexpr int kBusyTurns = 300;  // A few microseconds.
  const auto open = [&] { return !isDecided(id); };
  if (id.p2p || !open()) {
    return;
  }
  const Agreement& agreement = lane_->agreement();
  for (int launchLock = 0; launchLock < kBusyTurns && agreement.oneHost() && !agreement.ready();
       ++launchLock) {
    relaxCore();
  }
  const Time maxWait = agreement.oneHost() ? 30us : 200us;
  poll(lock, false);
  // The peer, or the monitor that brings its vote, may need this very core.
  for (const Time end = open() ? monotonicNow() + maxWait : Time{};
       open() && monotonicNow() < end;) {
    lock.unlocked([] { yieldCore(); });
    poll(lock, false);
  }
}

bool Sequencer::await(Lock& lock, const CallId& id, Time limit, bool interruptible,
                      FunctionRef<bool()> done) {
  constexpr Time kInterruptCheck = std::chrono::milliseconds(125);
  if (const bool over = done(); over || enforcer_ == nullptr) {
    return over;
  }
  OwnStatus& own = monitor_.node().own();
  const Time start = monotonicNow();
  const int callbacks = thisThread().insideCallback ? 1 : 0;
  const std::uint64_t handle = own.beginWait(threadId(), id, limit != kForever, start);
  own.countCallbacks(-callbacks);
  const boost::scope::defer_guard endWait([&] {
    own.countCallbacks(callbacks);
    own.endWait(handle);
  });
  // Spinning is part of the wait, or a rank that goes from one wait to the next would seem late.
  spin(lock, id);
  if (done()) {
    return true;
  }
  Time nextCheck = start + kInterruptCheck;
  for (Time now = start; poll(lock, true), !done() && now < start + limit; now = monotonicNow()) {
    if (now < nextCheck) {
      ++awaiters_;
      sleep(lock, std::min(nextCheck, start + limit) - now);
      --awaiters_;
      continue;
    }
    nextCheck = now + kInterruptCheck;
    if (const auto interrupt =
            interruptible ? lock.without([] { interpreter().checkInterrupt(); }) : nullptr) {
      std::rethrow_exception(interrupt);
    }
  }
  return done();
}

void Sequencer::sleep(Lock& lock, Time limit) {
  ++sleepers_;
  lock.wait(changed_, limit);
  --sleepers_;
}

void Sequencer::launchDeferred(Lock& lock) {
  while (std::optional<CallId> id = lane_ != nullptr ? order_.ready() : std::nullopt) {
    id->lane = lane_->spec().id;
    order_.beginLaunch(*id);
    const boost::scope::defer_guard endLaunch([&] {
      order_.endLaunch();
      notify();
    });
    launch_(lock, *id);
  }
}

[[gnu::hot, gnu::flatten]] void Sequencer::unlockLaunch() {
  order_.endLaunch();
  notify();
  launchSoon();
}

void Sequencer::scheduleLaunch() {
  if (awaiters_ == 0 && order_.ready() && !std::exchange(launchScheduled_, true)) {
    runOnWorker(Task::Launch, [this](Lock& lock) {
      launchScheduled_ = false;
      launchReady(lock);
    });
  }
}

void Sequencer::runOnWorker(Task kind, std::function<void(Lock&)> work) {
  Threads::run(kind, [this, owner = keepAlive(), work = std::move(work)] {
    monitor_.runInBackground(work);
  });
}

}  // namespace checked_nccl
