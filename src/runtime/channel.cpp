#include "runtime/channel.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "runtime/job.hpp"
#include "runtime/process.hpp"
#include "runtime/workers.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kSpin = 30us;
constexpr Time kInterruptCheck = 50ms;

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

/// Runs `work` without the lock, and returns what it threw.
template <typename Work>
std::exception_ptr attemptUnlocked(std::unique_lock<std::mutex>& lock, const Work& work) {
  std::exception_ptr error;
  lock.unlock();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  return error;
}

std::string firstLine(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    const std::string text = caught.what();
    return text.empty() ? "(no message)" : text.substr(0, text.find('\n'));
  }
}

std::exception_ptr destroyedError() {
  return std::make_exception_ptr(std::runtime_error("checked_nccl: this group has been destroyed"));
}

}  // namespace

bool& Channel::insideCallback() {
  thread_local bool inside = false;
  return inside;
}

Channel::Channel(std::shared_ptr<Job> job, Lane& lane)
    : job_(std::move(job)),
      members_(lane.spec().members),
      group_(lane.spec().group),
      lane_(&lane) {}

Channel::Lock Channel::enter() {
  if (job_->inherited()) {
    throw std::runtime_error(
        "checked_nccl: this group belongs to the parent process, so a forked child cannot use it");
  }
  return Lock(job_->mutex_);
}

void Channel::setTimeout(Time timeout) {
  const Lock lock = enter();
  if (lane_ != nullptr) {
    lane_->setTimeout(timeout);
  }
}

void Channel::onAbort(std::function<void()> abort) {
  const Lock lock = enter();
  abort_ = std::move(abort);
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

Ticket Channel::post(Lock& lock, CallPtr call, std::optional<Time> timeout,
                     const OperationPtr& operation) {
  if (failure_) {
    raise(lock, failure_);
  }
  if (lane_ == nullptr || lane_->closing()) {
    std::rethrow_exception(destroyedError());
  }
  const Ticket ticket = Node::nextTicket(*lane_, *call);
  job_->callers_.insert(threadId());
  job_->hurriedUntil_.reset();
  if (operation) {
    operation->ticket_ = ticket;
    operation->thread_ = threadId();
    open_.emplace(ticket, operation);
  }
  if (!ticket.transfer) {
    collectives_.push_back({ticket.number, operation});
  }
  job_->node_.post(*lane_, std::move(call), monotonicNow(), timeout);
  return ticket;
}

void Channel::poll(Lock& lock, bool listen) {
  if (lane_ != nullptr) {
    lane_->poll(monotonicNow(), listen);
  }
  job_->dispatch(lock, this);
  launchReady(lock);
}

void Channel::submit(CallPtr call, const OperationPtr& operation, Launch policy,
                     std::optional<Time> timeout) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), timeout, operation);
  if (policy != Launch::Defer && !ticket.transfer) {
    gate(lock, ticket, policy == Launch::Gate ? kGatePatience : Time{});
  }
  poll(lock, true);
}

void Channel::pass(CallPtr call, const std::function<void()>& launch, Time patience,
                   std::optional<Time> timeout) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), timeout, nullptr);
  if (ticket.transfer) {
    poll(lock, false);
    lock.unlock();
    launch();
    return;
  }
  gate(lock, ticket, patience);
  await(lock, ticket, kForever, false, [&] {
    return failure_ || lane_ == nullptr ||
           (!launching_ && collectives_.front().seq == ticket.number);
  });
  if (failure_) {
    raise(lock, failure_);
  }
  if (lane_ == nullptr) {
    std::rethrow_exception(destroyedError());
  }
  collectives_.pop_front();
  launching_ = true;
  // NCCL blocks in a group's first call until the peers come, which makes this a wait like any.
  const bool ahead = ticket.number >= agreed_;
  passedUpTo_ = ticket.number + 1;
  const std::uint64_t handle =
      ahead ? job_->node_.beginWait(threadId(), ticket, false, monotonicNow()) : 0;
  const std::exception_ptr error = attemptUnlocked(lock, launch);
  if (ahead) {
    job_->node_.endWait(handle);
  }
  launching_ = false;
  job_->node_.finish(ticket, monotonicNow());
  changed_.notify_all();
  launchReady(lock);
  if (failure_ && (error || ahead)) {
    raise(lock, failure_);
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

void Channel::gate(Lock& lock, const Ticket& ticket, Time patience) {
  const auto decided = [&] { return failure_ || lane_ == nullptr || ticket.number < agreed_; };
  poll(lock, false);
  // A gate that has given way stays open until the peers have caught up.
  if (patience == kForever || (patience != Time{} && released_ <= agreed_)) {
    try {
      await(lock, ticket, patience, patience == kForever, decided);
    } catch (const std::exception&) {
      std::erase_if(collectives_, [&](const Queued& entry) { return entry.seq == ticket.number; });
      throw;
    }
  }
  if (!decided() && lane_->doomed(ticket.number)) {
    await(lock, ticket, kForever, false, decided);
  }
  if (failure_) {
    raise(lock, failure_);
  }
  released_ = std::max(released_, ticket.number + 1);
  launchReady(lock);
}

bool Channel::await(Lock& lock, const Ticket& ticket, Time limit, bool interruptible,
                    const std::function<bool()>& done) {
  const auto step = [&](bool listen) {
    poll(lock, listen);
    return done();
  };
  if (done()) {
    return true;
  }
  // Peers that are in step vote within microseconds, which is less than it takes to be woken.
  const Time start = monotonicNow();
  while (!ticket.transfer && ticket.number >= agreed_ && monotonicNow() < start + kSpin) {
    attemptUnlocked(lock, std::this_thread::yield);
    if (step(false)) {
      return true;
    }
  }
  const std::uint64_t handle = job_->node_.beginWait(threadId(), ticket, limit != kForever, start);
  job_->waitingCallbacks_ += insideCallback() ? 1 : 0;
  std::exception_ptr interrupt;
  Time nextCheck = start + kInterruptCheck;
  for (Time now = start; !interrupt && !step(true) && now < start + limit; now = monotonicNow()) {
    if (now < nextCheck) {
      changed_.wait_for(lock, std::min(nextCheck, start + limit) - now);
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
  if (!await(lock, operation.ticket_, limit.value_or(kForever), true,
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

void Channel::matched(const Ticket& ticket, Rank sender) {
  if (!ticket.transfer) {
    agreed_ = ticket.number + 1;
  }
  if (const auto found = open_.find(ticket); found != open_.end()) {
    Operation& operation = *found->second;
    operation.matched_ = true;
    operation.sender_ = sender;
    if (ticket.transfer) {
      transfers_.push_back(found->second);
    } else if (operation.returned_ && !operation.error_) {
      job_->node_.finish(ticket, monotonicNow());
      settleLater(std::move(open_.extract(found).mapped()));
    }
  } else if (ticket.transfer) {
    job_->node_.finish(ticket, monotonicNow());
  }
  changed_.notify_all();
}

bool Channel::launchable() const {
  return !transfers_.empty() || (!collectives_.empty() && collectives_.front().operation &&
                                 collectives_.front().seq < std::max(agreed_, released_));
}

void Channel::launchSoon() {
  if (!launching_ && launchable() && !std::exchange(launchScheduled_, true)) {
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
}

void Channel::returned(const OperationPtr& operation, const std::exception_ptr& error,
                       bool refused) {
  const std::string rejection = refused ? firstLine(error) : "";  // This can take the GIL.
  Lock lock(job_->mutex_);
  const Ticket ticket = operation->ticket_;
  operation->returned_ = true;
  --inFlight_;
  changed_.notify_all();
  if (!open_.contains(ticket)) {
    return;
  }
  if (error) {
    // The inner backend's error is often the echo of a peer's death, which has a better report.
    operation->error_ = error;
    lane_->markBroken(ticket, monotonicNow(), rejection);
    if (failure_) {
      job_->node_.finish(ticket, monotonicNow());
      ended(ticket, failure_);
    }
  } else if (operation->matched_) {  // Even a finished operation gives no result before agreement.
    job_->node_.finish(ticket, monotonicNow());
    open_.erase(ticket);
    ++settling_;
    const bool settled = settle(lock, *operation, !insideLaunch);
    if (!settled) {
      settleLater(operation);
    }
  }
}

void Channel::ended(const Ticket& ticket, const ReportPtr& report) {
  ownCallFailed_ = ownCallFailed_ || report;
  passedAhead_ = passedAhead_ || (report && ticket.transfer && !open_.contains(ticket));
  if (!ticket.transfer) {
    const auto queued = std::ranges::lower_bound(collectives_, ticket.number, {}, &Queued::seq);
    if (queued != collectives_.end() && queued->seq == ticket.number) {
      collectives_.erase(queued);
    }
  }
  if (auto entry = open_.extract(ticket)) {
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

void Channel::failed(const ReportPtr& report, Time now) {
  failure_ = report;
  passedAhead_ = passedUpTo_ > agreed_;
  exitAt_ = now + job_->settings().exitAfter;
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
  // Aborting lets blocked work go on with incomplete data, so it waits until the program knows.
  if (passedAhead_ && abort_) {
    Workers::instance().run(std::exchange(abort_, nullptr));
  }
  attemptUnlocked(lock, [&] { job_->reporter_.markDelivered(report); });
}

void Channel::raise(Lock& lock, const ReportPtr& report) {
  deliver(lock, report);
  std::rethrow_exception(interpreter().error(report));
}

}  // namespace checked_nccl
