#include "runtime/channel/channel.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {

Channel::Channel(std::shared_ptr<Job> job, Monitor& monitor, Lane& lane, Time timeout)
    : job_(std::move(job)),
      members_(lane.spec().members),
      group_(lane.spec().group),
      sequencer_(monitor, *this, lane,
                 [this](Lock& lock, const CallId& id) { cpu_.launch(lock, id); }),
      backendTimeout_(timeout) {
  if (lane.spec().observed) {
    observation_.emplace(sequencer_, queue_, gpu_);
  }
}

void Channel::runBlocking(CallPtr call, FunctionRef<void()> run, std::optional<Time> timeout) {
  if (observation_) {
    const std::optional<CallId> id = observation_->begin(std::move(call), timeout);
    observation_->around(id, run);
    return id ? observation_->end(*id) : void();
  }
  monitor().run([&](Lock& lock) {
    const CallId id = sequencer_.post(lock, std::move(call), timeout);
    sequencer_.admit(lock, id, kForever);
    const Sequencer::Turn turn(sequencer_, id);
    const std::exception_ptr error = lock.without(run);
    sequencer_.finish(id);
    sequencer_.raiseAfterLaunch(lock, error, false);
  });
}

void Channel::setHooks(BackendHooks hooks, GpuLauncher::BrokenTest isBroken) {
  const Lock lock(monitor());
  hooks = abortPolicy_.swapHooks(std::move(hooks));  // The old ones outlive the lock.
  isBroken = gpu_.swapBrokenTest(std::move(isBroken));
}

void Channel::setTimeout(Time timeout) {
  const Lock lock(monitor());
  backendTimeout_ = timeoutDropped_ ? kForever : timeout;
  if (Lane* lane = sequencer_.lane()) {
    lane->setTimeout(std::min(backendTimeout_, monitor().settings().longestTimeout));
  }
}

void Channel::extendTimeout(Time extra) {
  const Lock lock(monitor());
  if (Lane* lane = sequencer_.lane()) {
    lane->extendTimeout(extra);
  }
}

void Channel::dropTimeout() {
  monitor().run([&](Lock&) { timeoutDropped_ = true; });
  setTimeout(kForever);
}

Time Channel::timeout() {
  return monitor().run([&](Lock&) { return backendTimeout_; });
}

bool Channel::allChoseGpu() {
  const Lock lock(monitor());
  return sequencer_.lane() != nullptr && sequencer_.lane()->allChoseGpu();
}

void Channel::setModel(ModelState model) {
  if (!monitor().inherited()) {
    monitor().run(
        [&](Lock&) { monitor().node().own().models().set(std::move(model), sequencer_.lane()); });
  }
}

bool Channel::hasFailed() {
  return monitor().run([&](Lock&) { return sequencer_.failure() != nullptr; });
}

void Channel::raiseIfFailed() {
  monitor().run([&](Lock& lock) { sequencer_.raiseIfOver(lock); });
}

bool Channel::errorSeen() {
  return monitor().run([&](Lock&) { return monitor().reporter().delivered(sequencer_.failure()); });
}

void Channel::handle(const Event& event) {
  const CallId& id = event.call;
  INVARIANT(sequencer_.lane() != nullptr);
  if (observation_) {  // The sequencer is not told of a failure, so nothing raises or aborts.
    observation_->handle(event);
  } else if (event.type == Event::Type::Matched && !id.transfer) {
    sequencer_.order().noteAgreed(id.number);
  } else if (event.type == Event::Type::Ended) {
    ownCallFailed_ = ownCallFailed_ || event.report;
    sequencer_.order().remove(id);
    if (event.report && !cpu_.open().contains(id)) {
      abortPolicy_.noteEnded(id);
    }
  } else if (event.type == Event::Type::LaneFailed) {
    ownCallFailed_ = ownCallFailed_ || event.report->ofState;
    sequencer_.noteFailure(event.report);
    abortPolicy_.noteFailure(event.report, sequencer_.order().runsAhead());
  } else if (event.type == Event::Type::Connect) {
    connection_.start();
  }
  sequencer_.notify();
  cpu_.handle(event);
  gpu_.handle(event);
}

void Channel::tick(Time now) {
  if (Lane* lane = sequencer_.lane(); lane != nullptr && sequencer_.failure()) {
    abortPolicy_.advance(*lane, false, now);
    abortPolicy_.enforceDeadline(*lane, backendTimeout_, now);
  }
  cpu_.tick();
  gpu_.tick();
  indirectWaits_.tick(now);
}

void Channel::beforeDelivery(const ReportPtr& report) {
  if (sequencer_.lane() != nullptr && sequencer_.failure() &&
      sequencer_.failure()->id == report->id) {
    abortPolicy_.failLaterLaunches(*sequencer_.lane(), false);
  }
}

void Channel::failLaunchesFrom(std::uint64_t launch, const ReportPtr& report) {
  const auto later =
      std::ranges::find_if(queue_.entries(), [&](auto& e) { return e.launch >= launch; });
  const Lane* lane = sequencer_.lane();
  // What the program has launched since it got the error is its own affair.
  if (later == queue_.entries().end() || lane == nullptr ||
      later->launch > monitor().reporter().deliveredAt(report)) {
    return;
  }
  monitor().node().abortBarrier().noteWork(lane->spec().id);
  if (!lane->failed()) {
    RARE_BRANCH("a group fails because its call is queued behind a failed one");
    monitor().node().failBehind(*lane, later->call, report, monotonicNow());
  }
}

void Channel::describe(Status& status) {
  constexpr std::size_t kMostListed = 16;
  OwnStatus& own = monitor().node().own();
  if (const Lane* lane = sequencer_.lane(); lane != nullptr && abortPolicy_.unseenFailure(*lane)) {
    status.stuckBehind = lane->failure().report;
  }
  observation_ ? observation_->describe(status) : indirectWaits_.describe(status);
  for (std::size_t i = 0; i < std::min(queue_.entries().size(), kMostListed); ++i) {
    const GpuQueue::Entry& entry = queue_.entries()[i];
    if (auto wait = entry.launch != 0 ? own.describeWait(0, entry.call) : std::nullopt) {
      wait->launch = entry.launch;
      wait->stream = entry.stream;
      status.queue.push_back(std::move(*wait));
    }
  }
}

void Channel::beginClose(const std::optional<Raised>& raised, Stack at) {
  if (!monitor().inherited()) {
    monitor().runInBackground([&](Lock&) {
      if (Lane* lane = sequencer_.lane()) {
        monitor().node().own().noteRaised(raised && raised->handled ? std::nullopt : raised);
        lane->beginClose(std::move(at), monotonicNow());
      }
    });
  }
}

/// The inner backend is then left to end as it would without the checker.
void Channel::closeObserved(bool inError) {
  monitor().runInBackground([&](Lock& lock) {
    observation_->drain(lock, inError);
    sampling_.beforeLeaving(lock, inError);
  });
  monitor().runInBackground([&](Lock& lock) { leave(lock, inError); });
}

Channel::Closed Channel::close(std::optional<Raised> raised, Stack at) {
  if (monitor().inherited()) {
    return {.backendBusy = true};
  }
  if (observation_) {
    beginClose(raised, std::move(at));
    closeObserved(raised && !raised->handled);
    return {};
  }
  return monitor().run([&](Lock& lock) {
    // A program that has given up waiting for a call must not be made to wait for it here.
    if (raised && raised->handled && !cpu_.hasGivenUp()) {
      raised.reset();
    }
    if (!raised) {
      connection_.beforeLeaving(lock);
      cpu_.awaitCallbacks(lock);
    }
    if (Lane* lane = sequencer_.lane()) {
      monitor().node().own().noteRaised(raised);
      lane->beginClose(std::move(at), monotonicNow());
      for (const GpuQueue::Entry& entry : queue_.entries()) {
        if (entry.launch == 0) {  // Its batch was never ended, so it will never run.
          sequencer_.finish(entry.call);
        }
      }
      drain(lock, raised.has_value());
      sampling_.beforeLeaving(lock, raised.has_value());
    }
    return leave(lock, raised.has_value());
  });
}

/// Waits for the calls that the peers need this rank for, so that none is left a partial result.
void Channel::drain(Lock& lock, bool inError) {
  std::optional<Time> deadline;
  while (const Lane* lane = sequencer_.lane()) {
    const Time now = monotonicNow();
    const ReportPtr failure = sequencer_.failure();
    if ((inError || failure) && !deadline) {
      deadline = monitor().drainDeadline(now);
    }
    const std::optional<CallId> id = lane->firstUnfinished(inError);
    const bool warns = lane->owesWarnings() || monitor().node().warnings().pending();
    if ((!id && !warns) || (deadline && now >= *deadline)) {
      return;
    }
    if (!id) {
      sequencer_.sleep(lock, kTick);
      continue;
    }
    sequencer_.await(lock, *id, deadline ? *deadline - now : kForever, true, [&] {
      return sequencer_.lane() == nullptr || lane->firstUnfinished(inError) != id ||
             sequencer_.failure() != failure;
    });
  }
}

Channel::Closed Channel::leave(Lock& lock, bool inError) {
  monitor().dispatch();
  const ReportPtr failure = sequencer_.failure();
  Closed closed{
      .failed = failure != nullptr,
      .backendBusy = cpu_.backendBusy() || !queue_.entries().empty() || connection_.backendBusy()};
  const Lane* lane = sequencer_.lane();
  if (lane == nullptr) {
    return closed;
  }
  const Id id = lane->spec().id;
  if (!observation_) {
    abortPolicy_.advance(*lane, true, monotonicNow());
  }
  monitor().dispatch();
  closed.aborting = queue_.aborting();
  while (!cpu_.open().empty()) {
    ownCallFailed_ = ownCallFailed_ || failure;
    cpu_.fail(CallId(cpu_.open().begin()->first), failure);
  }
  sequencer_.noteClosed();
  sequencer_.notify();
  monitor().node().lanes().close(id);
  monitor().node().own().noteActivity();
  queue_.clear();
  if (failure && !monitor().reporter().delivered(failure)) {
    closed.unseen = ownCallFailed_ && !inError ? failure : nullptr;
    monitor().reporter().print(failure);
    monitor().deliver(lock, failure);
  }
  // These hold the inner backend, whose end may take the GIL.
  std::optional unused(
      std::tuple(abortPolicy_.swapHooks({}), gpu_.swapBrokenTest(nullptr), connection_.cancel()));
  lock.without([&] { unused.reset(); });
  monitor().remove(lock, id);
  return closed;
}

}  // namespace checked_nccl
