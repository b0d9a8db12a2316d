// A followed operation from its launch until the program has its outcome.

#include <algorithm>
#include <utility>

#include "os/workers.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"

namespace checked_nccl {
namespace {

/// Callbacks must not run inside a launch: one that waited for a later call would block its launch.
thread_local bool insideLaunch = false;

class FlagScope {
 public:
  explicit FlagScope(bool& flag) : flag_(flag), before_(std::exchange(flag, true)) {}
  FlagScope(const FlagScope&) = delete;
  FlagScope& operator=(const FlagScope&) = delete;
  ~FlagScope() { flag_ = before_; }

 private:
  bool& flag_;
  bool before_;
};

}  // namespace

bool Channel::launchable() const {
  return !transfers_.empty() || (!collectives_.empty() && collectives_.front().operation &&
                                 collectives_.front().seq < std::max(agreed_, released_));
}

void Channel::launchSoon() {
  if (sleepers_ == 0 && !launching_ && launchable() && !std::exchange(launchScheduled_, true)) {
    Workers::instance().run([self = shared_from_this()] {
      Lock lock(self->job_->mutex_);
      self->launchScheduled_ = false;
      self->launchReady(lock);
    });
  }
}

void Channel::launchReady(Lock& lock) {
  while (!launching_ && launchable()) {
    OperationPtr operation;
    if (transfers_.empty()) {
      operation = std::move(collectives_.front().operation);
      collectives_.pop_front();
    } else {
      operation = std::move(transfers_.front());
      transfers_.pop_front();
    }
    launch(lock, std::move(operation));
  }
}

void Channel::launch(Lock& lock, OperationPtr operation) {
  launching_ = true;
  ++inFlight_;
  attemptUnlocked(lock, [&, sender = operation->sender_] {
    const FlagScope scope(insideLaunch);
    try {
      operation->launch(sender, [self = shared_from_this(), operation](const auto& error) {
        self->returned(operation, error, false);
      });
    } catch (const std::exception&) {
      returned(operation, std::current_exception(), true);
    }
  });
  launching_ = false;
  changed_.notify_all();
  attemptUnlocked(lock, [&] { operation.reset(); });
}

void Channel::returned(const OperationPtr& operation, const std::exception_ptr& error,
                       bool refused) {
  const std::string rejection = refused ? firstLine(error) : "";
  SummaryPtr summary = error ? nullptr : operation->summarise();
  Lock lock(job_->mutex_);
  operation->summary_ = std::move(summary);
  const CallId callId = operation->callId_;
  operation->returned_ = true;
  --inFlight_;
  changed_.notify_all();
  if (!open_.contains(callId)) {
    return;
  }
  if (error) {
    // The inner backend's error is often the echo of a peer's death, which has a better report.
    operation->error_ = error;
    lane_->markBroken(callId, monotonicNow(), rejection);
    if (failure_) {
      job_->node_.finish(callId, monotonicNow());
      ended(callId, failure_);
    }
  } else if (operation->matched_ && conclude(*operation)) {  // No result precedes agreement.
    open_.erase(callId);
    ++settling_;
    const bool settled = settle(lock, *operation, !insideLaunch);
    if (!settled) {
      settleLater(operation);
    }
  }
  job_->dispatch(lock);
}

void Channel::ended(const CallId& callId, const ReportPtr& report) {
  ownCallFailed_ = ownCallFailed_ || report;
  checkingValues_.erase(callId);
  if (report && !open_.contains(callId) && (untracked_ || findOnGpu(callId) != nullptr)) {
    ranAhead_ = true;
  }
  if (!report) {
    untrack(callId);
  }
  leaveLine(callId);
  if (auto entry = open_.extract(callId)) {
    OperationPtr& operation = entry.mapped();
    std::erase(transfers_, operation);
    operation->report_ = report;
    if (report || !operation->error_) {
      operation->error_ = report ? interpreter().error(report) : destroyedError();
    }
    settleLater(std::move(operation));
  }
  changed_.notify_all();
}

void Channel::failed(const ReportPtr& report) {
  constexpr Time kSavingLimit = std::chrono::seconds(5);
  failure_ = report;
  ranAhead_ = untracked_ && released_ > agreed_;
  if (hooks_.failed) {
    job_->errands_.run([failed = std::exchange(hooks_.failed, nullptr), report] { failed(report); },
                       kSavingLimit);
  }
  changed_.notify_all();
}

void Channel::settleLater(OperationPtr operation) {
  ++settling_;
  unsettled_.push_back(std::move(operation));
  // One thread serves a burst. If a callback blocks it, the next tick adds another.
  if (settlers_ == 0) {
    settleBacklog();
  }
}

void Channel::settleBacklog() {
  ++settlers_;
  Workers::instance().run([self = shared_from_this()] {
    Lock lock(self->job_->mutex_);
    while (!self->unsettled_.empty()) {
      OperationPtr operation = std::move(self->unsettled_.front());
      self->unsettled_.pop_front();
      self->settle(lock, *operation, true);
      attemptUnlocked(lock, [&] { operation.reset(); });
    }
    --self->settlers_;
  });
}

bool Channel::settle(Lock& lock, Operation& operation, bool mayBlock) {
  // As on Gloo, a wait returns after the callbacks. But none may delay an error.
  if (operation.error_) {
    if (operation.report_ && !operation.future().empty()) {
      deliver(lock, operation.report_);
    }
    operation.ended_ = true;
    changed_.notify_all();
  }
  bool settled = true;
  attemptUnlocked(lock, [&, error = operation.error_] {
    const FlagScope scope(insideCallback());
    settled = operation.settle(error, mayBlock);
  });
  operation.ended_ = settled;
  --settling_;
  changed_.notify_all();
  return settled;
}

void Channel::deliver(Lock& lock, const ReportPtr& report) {
  job_->node_.noteDelivered(report);
  const Time now = monotonicNow();
  for (const auto& [id, channel] : job_->channels_) {
    if (channel->failure_ && channel->failure_->id == report->id) {
      channel->failLaterLaunches(now);
      channel->told_ = true;
    }
  }
  job_->dispatch(lock);
  attemptUnlocked(lock, [&] { job_->reporter_.markDelivered(report); });
}

void Channel::raise(Lock& lock, const ReportPtr& report) {
  deliver(lock, report);
  std::rethrow_exception(interpreter().error(report));
}

}  // namespace checked_nccl
