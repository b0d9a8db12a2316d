#include "runtime/channel/completions.hpp"

#include <boost/scope/defer.hpp>

namespace checked_nccl {
namespace {

using Stage = Operation::Stage;

/// Sets a flag of this thread until the result is destroyed.
auto raiseFlag(bool& flag) {
  return boost::scope::defer_guard([&flag, before = std::exchange(flag, true)] { flag = before; });
}

}  // namespace

void Completions::follow(const CallId& id, const OperationPtr& operation) {
  constexpr std::size_t kMostStale = 16;
  operation->begin(id, threadId());
  if (callers_.size() > open_.size() + kMostStale) {
    callers_.clear();
    for (const auto& entry : open_) {
      callers_.insert(entry.second.operation->thread());
    }
  }
  callers_.insert(threadId());
  open_.emplace(id, Open{operation});
}

[[gnu::hot]] OperationPtr Completions::submit(const StepCall& call, Attempt& attempt, bool blocking,
                                              std::optional<Time> timeout) {
  Monitor& monitor = sequencer_.monitor();
  const LaunchOrder& order = sequencer_.order();
  OperationPtr operation;
  const auto launchOnce = [&] { return operation || attempt.launch(); };
  sequencer_.around(launchOnce, [&](Lock& lock, const auto& launch) {
    const std::optional<CallId> id = sequencer_.post(lock, call, timeout);
    if (!id) [[unlikely]] {
      return;
    }
    std::optional<Sequencer::Turn> turn;
    if (sequencer_.holdOrDefer(lock, *id, blocking)) {
      turn.emplace(sequencer_, *id);
      monitor.log("launching ", *id);
      bool over = false;
      std::ignore = lock.without([&] { over = launch() && !id->transfer; });  // It throws nothing.
      if (over && blocking && !order.isTrusted(id->number)) {
        sequencer_.spin(lock, *id);
      }
      if (over && sequencer_.sound() && order.isTrusted(id->number)) [[likely]] {
        return sequencer_.finish(*id);
      }
    }
    operation = keep(lock, *id, attempt, turn);
  });
  return operation;
}

/// Follows a call that is not over. It has been launched if it has its `turn`.
OperationPtr Completions::keep(Lock& lock, const CallId& id, Attempt& attempt,
                               std::optional<Sequencer::Turn>& turn) {
  Monitor& monitor = sequencer_.monitor();
  OperationPtr operation;
  if (const std::exception_ptr error = lock.without([&] { operation = attempt.keep(); })) {
    // The peers have this rank's vote, and would wait for a call that can never be launched.
    std::string why;
    lock.unlocked([&] { why = firstLineOf(error); });
    sequencer_.raise(lock, monitor.failInternally("a call could not be followed: " + why));
    return nullptr;
  }
  follow(id, operation);
  if (sequencer_.lane() == nullptr || sequencer_.lane()->isOver(id)) {
    RARE_BRANCH("a call ends before it has an operation");
    fail(id, sequencer_.failure());
  } else if (!turn && (!id.transfer || sequencer_.lane()->isMatched(id))) {
    sequencer_.order().defer(id);
  }
  if (turn) {
    start(lock, operation, kAnyRank);
    turn.reset();
  }
  sequencer_.poll(lock, true);
  return operation;
}

std::optional<Time> Completions::ownLimit(const CallId& id, std::optional<Time> limit) {
  Lane* lane = sequencer_.lane();
  if (lane == nullptr || !id.transfer || limit <= lane->spec().timeout) {
    return limit;
  }
  lane->mailbox().setTimeout(id.number, std::min(*limit, lane->spec().longestTimeout));
  return std::nullopt;
}

void Completions::waitInBackend(const Operation& operation, std::optional<Time> limit,
                                FunctionRef<void()> work) {
  sequencer_.around(work, [&](Lock& lock, const auto& wait) {
    const CallId& id = operation.callId();
    if (const auto error =
            sequencer_.waitInBackend(lock, id, ownLimit(id, limit).has_value(), wait)) {
      std::rethrow_exception(error);
    }
  });
}

void Completions::forgetIfRecv(const Operation& dropped) {
  sequencer_.monitor().runInBackground([&](Lock&) {
    const CallId& id = dropped.callId();
    if (id.transfer && open_.contains(id) &&
        sequencer_.lane()->mailbox().find(id.number)->call->op == Op::Recv) {
      sequencer_.finish(id);
      fail(id, nullptr);
    }
  });
}

bool Completions::wait(Operation& operation, std::optional<Time> limit) {
  return operation.stage() == Stage::Succeeded || sequencer_.monitor().run([&](Lock& lock) {
    const CallId& id = operation.callId();
    limit = ownLimit(id, limit);
    const boost::scope::defer_guard note([&] { givenUp_ = operation.ended() ? givenUp_ : id; });
    const auto over = [&] { return operation.ended() || operation.waitAborted(); };
    if (limit) {
      operation.waitElsewhere();
    }
    while (sequencer_.await(lock, id, limit.value_or(kForever), true, [&] {
      return over() || operation.wantsWaiter();
    }) && !over()) {
      lock.unlocked([&] { operation.waitHere(); });
    }
    if (!operation.ended()) {
      return false;
    }
    sequencer_.raise(lock, operation.report());
    if (operation.error()) {
      std::rethrow_exception(operation.error());
    }
    return true;
  });
}

void Completions::abortWait(Operation& operation) {
  sequencer_.monitor().run([&](Lock&) {
    operation.abortWait();
    operation.waitElsewhere();
    sequencer_.notify();
  });
}

void Completions::noteDropped(const Operation& send, bool wentOn) {
  if (sequencer_.monitor().inherited()) {
    return;
  }
  sequencer_.monitor().runInBackground([&](Lock&) {
    if (sequencer_.sound() && send.stage() <= (wentOn ? Stage::Posted : Stage::Launched)) {
      sequencer_.monitor().node().warnOfDroppedSend(*sequencer_.lane(), send.callId());
    }
  });
}

void Completions::awaitOwnCalls() {
  const auto own = [](const auto& entry) {
    return !entry.first.transfer && entry.second.operation->thread() == threadId();
  };
  sequencer_.monitor().run([&](Lock& lock) {
    for (auto open = std::ranges::find_if(open_, own); open != open_.end();) {
      const CallId id = open->first;
      sequencer_.await(lock, id, kForever, true, [&] { return !open_.contains(id); });
      open = std::find_if(open_.upper_bound(id), open_.end(), own);
    }
  });
}

void Completions::awaitCallbacks(Lock& lock) {
  const auto hasFuture = [](const auto& entry) {
    return !entry.first.transfer && !entry.second.operation->future().empty();
  };
  CallId from;
  for (Time since = monotonicNow(); sequencer_.sound() && !thisThread().insideCallback;) {
    const Time left = since + sequencer_.lane()->spec().timeout - monotonicNow();
    auto found = std::find_if(open_.lower_bound(from), open_.end(), hasFuture);
    found = found != open_.end() ? found : std::ranges::find_if(open_, hasFuture);
    if (found != open_.end()) {
      const CallId id = from = found->first;
      if (!sequencer_.await(lock, id, kForever, true,
                            [&] { return !sequencer_.sound() || !open_.contains(id); })) {
        return;
      }
      since = monotonicNow();
    } else if (settling_ != 0 && left > Time{}) {
      sequencer_.sleep(lock, left);
    } else {
      return;
    }
  }
}

void Completions::launch(Lock& lock, const CallId& id) {
  INVARIANT(open_.contains(id));
  sequencer_.monitor().log("launching ", id);
  const Mailbox::Transfer* transfer =
      id.transfer ? sequencer_.lane()->mailbox().find(id.number) : nullptr;
  start(lock, open_.at(id).operation, transfer != nullptr ? transfer->peer : kAnyRank);
}

void Completions::start(Lock& lock, OperationPtr operation, Rank sender) {
  ++inBackend_;
  if (operation->callId().transfer) {
    sinceTick_.push_back(operation->callId());
  }
  if (!operation->ended()) {
    operation->advance(Stage::Launched);
  }
  lock.unlocked([&] {
    // Callbacks must not run in here: one that waited for a later call would block its launch.
    const auto inside = raiseFlag(thisThread().insideLaunch);
    const OperationPtr own = std::move(operation);
    try {
      own->launch(sender, [this, own, owner = sequencer_.keepAlive()](const auto& error) {
        returned(own, error, false);
      });
    } catch (const std::exception&) {
      returned(own, std::current_exception(), true);
    }
  });
}

/// Called without the lock, on any thread. `refused` says that the launch itself threw.
void Completions::returned(const OperationPtr& operation, const std::exception_ptr& error,
                           bool refused) {
  const std::string refusal = refused ? firstLineOf(error) : "";
  SummaryPtr summary;
  std::string unread;
  try {
    summary = error ? nullptr : operation->summarise();
  } catch (const std::exception&) {  // Out of memory for the copy of a view, say.
    unread = "a call's could not be read: " + firstLineOf(std::current_exception());
  }
  sequencer_.monitor().runInBackground([&](Lock& lock) {
    const CallId& id = operation->callId();
    --inBackend_;
    sequencer_.notify();
    if (operation->ended()) {
      return;
    }
    if (!unread.empty()) {
      sequencer_.lane()->noteGap(
          {Check::Values, "values_unreadable"_finding, unread, Gap::Cause::Fault});
    }
    operation->advance(Stage::Returned);
    open_.at(id).summary = std::move(summary);
    if (error) {
      // The inner backend's error is often the echo of a peer's death, which has a better report.
      operation->noteBackendError(error);
      sequencer_.lane()->markBroken(id, monotonicNow(), refusal);
      if (!refused) {
        sequencer_.monitor().node().own().noteBackendError(id.lane);
      }
      if (sequencer_.failure()) {
        sequencer_.finish(id);
        fail(id, sequencer_.failure());
      }
    } else if (isConfirmed(id) && succeed(id)) {
      ++settling_;
      sequencer_.monitor().node().own().countCallbacks(1);
      if (!settle(lock, *operation, !thisThread().insideLaunch)) {
        settleLater(operation);
      }
    }
  });
}

/// Whether a call that has run needs no more word from its peers than that on its values.
bool Completions::isConfirmed(const CallId& id) {
  return id.transfer || open_.at(id).summary ? sequencer_.lane()->isMatched(id)
                                             : sequencer_.order().isTrusted(id.number);
}

/// Takes on a call that is agreed and has run. Returns it if it is to be settled, and null if its
/// values have to be cleared first.
OperationPtr Completions::succeed(const CallId& id) {
  Open& open = open_.at(id);
  if (open.summary) {
    open.operation->advance(Stage::CheckingValues);
    sequencer_.monitor().node().checkValues(*sequencer_.lane(), id, std::move(open.summary),
                                            monotonicNow());
    return nullptr;
  }
  open.operation->advance(Stage::Settling);
  sequencer_.finish(id);
  return std::move(open_.extract(id).mapped().operation);
}

void Completions::handle(const Event& event) {
  const auto found = open_.find(event.call);
  if (found == open_.end()) {
    return;
  }
  const Operation& operation = *found->second.operation;
  const bool matched = event.type == Event::Type::Matched;
  if (event.type == Event::Type::Ended) {
    fail(event.call, event.report);
  } else if (matched && event.call.transfer && operation.stage() == Stage::Posted) {
    sequencer_.order().defer(event.call);
  } else if ((matched && operation.stage() == Stage::Returned && !operation.backendError()) ||
             (event.type == Event::Type::ValuesCleared &&
              operation.stage() == Stage::CheckingValues)) {
    if (OperationPtr succeeded = succeed(event.call)) {
      settleLater(std::move(succeeded));
    }
  }
}

void Completions::fail(const CallId& id, const ReportPtr& report) {
  Operation& operation = *open_.at(id).operation;
  sequencer_.order().remove(id);
  operation.waitElsewhere();
  const bool unsent = id.transfer && sequencer_.lane() != nullptr && !sequencer_.lane()->closing();
  operation.fail(
      report, report && sequencer_.enforcer() != nullptr ? Enforcer::errorOf(report)
              : operation.backendError()                 ? operation.backendError()
              : unsent ? std::make_exception_ptr(std::runtime_error(
                             "checked_nccl: the ranks that could have sent this message have left"))
                       : Sequencer::destroyedError());
  settleLater(std::move(open_.extract(id).mapped().operation));
  sequencer_.notify();
}

void Completions::settleLater(OperationPtr operation) {
  ++settling_;
  sequencer_.monitor().node().own().countCallbacks(1);
  unsettled_.push_back(std::move(operation));
  if (settlers_ == 0) {
    addSettler();
  }
}

void Completions::tick() {
  for (const CallId& id : sinceTick_) {
    if (const auto found = open_.find(id); found != open_.end()) {
      found->second.operation->waitElsewhere();
    }
  }
  sinceTick_.clear();
  // One worker serves a burst. If a callback blocks it, each tick adds another.
  if (!unsettled_.empty()) {
    addSettler();
  }
}

void Completions::addSettler() {
  ++settlers_;
  sequencer_.runOnWorker(Task::Callback, [this](Lock& lock) {
    while (!unsettled_.empty()) {
      OperationPtr operation = std::move(unsettled_.front());
      unsettled_.pop_front();
      settle(lock, *operation, true);
      lock.unlocked([&] { operation.reset(); });
    }
    --settlers_;
  });
}

/// Runs the program's callbacks. As on Gloo, a wait for a call that succeeded returns after them.
bool Completions::settle(Lock& lock, Operation& operation, bool mayBlock) {
  if (operation.report() && !operation.future().empty() && sequencer_.enforcer() != nullptr) {
    sequencer_.enforcer()->deliver(lock, operation.report());
  }
  bool settled = true;
  lock.unlocked([&] {
    const auto inside = raiseFlag(thisThread().insideCallback);
    settled = operation.settle(operation.error(), mayBlock);
  });
  if (settled && !operation.ended()) {
    operation.advance(Stage::Succeeded);
  }
  --settling_;
  sequencer_.monitor().node().own().countCallbacks(-1);
  sequencer_.notify();
  return settled;
}

}  // namespace checked_nccl
