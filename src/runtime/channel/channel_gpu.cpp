// Calls that are launched on their own thread, and that a GPU then runs in its own time.

#include <algorithm>
#include <set>
#include <utility>

#include "os/workers.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"

namespace checked_nccl {
namespace {

constexpr Time kCausePatience = std::chrono::seconds(3);

}  // namespace

/// Waits until the collectives before this one have been launched, and takes it out of their line.
void Channel::awaitTurn(Lock& lock, const Ticket& ticket) {
  await(lock, ticket, kForever, false, [&] {
    return failure_ || lane_ == nullptr ||
           (!launching_ && collectives_.front().seq == ticket.number);
  });
  raiseIfOver(lock);
  collectives_.pop_front();
  launching_ = true;
}

void Channel::endTurn(const Ticket& ticket) {
  if (!ticket.transfer) {
    launching_ = false;
    changed_.notify_all();
  }
}

/// Returns when a call that has been posted may be launched. `endTurn` must follow.
void Channel::admit(Lock& lock, const Ticket& ticket, Time patience) {
  if (!ticket.transfer) {
    gate(lock, ticket, patience);
    awaitTurn(lock, ticket);
    return;
  }
  // A send waits for the receiver's monitor, never for its program. If there is a recv by then, the
  // two are compared before this launch, and else before that of the recv.
  if (misfit_ || patience != Time{}) {
    await(lock, ticket, misfit_ ? kForever : std::min(patience, kGatePatience), false,
          [&] { return failure_ || lane_ == nullptr || (!misfit_ && lane_->isSighted(ticket)); });
  }
  raiseIfOver(lock);
}

void Channel::enterGpu(const Ticket& ticket, std::uint64_t launch) {
  onGpu_.push({ticket, launch});
  if (ticket.transfer) {
    lane_->markWaited(ticket.number, monotonicNow());
  }
}

/// The inner backend has thrown, and launched nothing. That is often the echo of a peer's death,
/// which has a better report, so the inquiry gets `patience` to look for one.
void Channel::refused(Lock& lock, const Ticket& ticket, const std::exception_ptr& error,
                      Time patience) {
  std::string rejection;
  attemptUnlocked(lock, [&] { rejection = firstLine(error); });
  untrack(ticket);
  if (lane_ != nullptr) {
    lane_->markBroken(ticket, monotonicNow(), rejection);
    await(lock, ticket, patience, false,
          [&] { return failure_ || lane_ == nullptr || lane_->isOver(ticket); });
    job_->node_.finish(ticket, monotonicNow());
  }
}

/// A report goes before the backend's own error. A call that is not `inDoubt` is none of its
/// concern.
void Channel::raiseAfterLaunch(Lock& lock, const std::exception_ptr& error, bool inDoubt) {
  if (failure_ && (error || inDoubt)) {
    raise(lock, failure_);
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

void Channel::pass(CallPtr call, FunctionRef<void()> run, std::optional<Time> timeout) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), timeout, nullptr);
  gate(lock, ticket, kForever);
  awaitTurn(lock, ticket);
  const std::exception_ptr error = attemptUnlocked(lock, run);
  launching_ = false;
  job_->node_.finish(ticket, monotonicNow());
  changed_.notify_all();
  launchReady(lock);
  raiseAfterLaunch(lock, error, false);
}

void Channel::agreeOnCreation(Store* store, const std::string& name, const GpuClaim& gpu,
                              Ballot ballot) {
  const CallPtr call = job_->noteCreation(name, members_);
  Call own =
      store != nullptr ? *job_->claimGpu(*store, group_, gpu, job_->claim(*store, call)) : *call;
  own.ballot = ballot;
  pass(std::make_shared<const Call>(std::move(own)), [] {});
}

void Channel::enqueue(CallPtr call, FunctionRef<Launched()> launch, Time patience,
                      std::optional<Time> timeout,
                      std::optional<FunctionRef<SummaryPtr()>> summarise) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), timeout, nullptr);
  admit(lock, ticket, patience);
  enterGpu(ticket, ++job_->launches_);
  const bool ahead = !lane_->isMatched(ticket);
  if (ticket.transfer) {
    job_->dispatch(lock, this);
  }
  // NCCL blocks in a group's first collective until the peers come, which is a wait like any.
  const bool blocks = !ticket.transfer && !std::exchange(connected_, true) && ahead;
  const std::uint64_t wait =
      blocks ? job_->node_.beginWait(threadId(), ticket, false, monotonicNow()) : 0;
  Launched launched;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { launched = launch(); });
  if (blocks) {
    job_->node_.endWait(wait);
  }
  endTurn(ticket);
  if (error) {
    refused(lock, ticket, error, kCausePatience);
  } else if (summarise && lane_ != nullptr && lane_->auditor().owes(ticket.number)) {
    audit(lock, ticket, *summarise);
  } else {
    track(ticket, launched);
    // A tick's worth of calls could be many, and waking a worker costs more than these few queries.
    constexpr std::size_t kCallsPerPoll = 128;
    if (launched.marker && ++sincePoll_ >= kCallsPerPoll && !std::exchange(pollingGpu_, true)) {
      pollGpu(lock);
    }
  }
  job_->dispatch(lock);
  raiseAfterLaunch(lock, error, ahead || summarise);
}

void Channel::follow(CallPtr call, const Launched& launched, Time patience) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), std::nullopt, nullptr);
  enterGpu(ticket, ++job_->launches_);
  track(ticket, launched);
  admit(lock, ticket, patience);
  endTurn(ticket);
  job_->dispatch(lock);
  raiseAfterLaunch(lock, nullptr, true);
}

void Channel::audit(Lock& lock, const Ticket& ticket, FunctionRef<SummaryPtr()> summarise) {
  SummaryPtr summary;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { summary = summarise(); });
  untrack(ticket);
  if (!failure_) {
    auditing_.insert(ticket);
    job_->node_.audit(ticket, std::move(summary), monotonicNow());
    await(lock, ticket, kForever, false,
          [&] { return failure_ || lane_ == nullptr || !auditing_.contains(ticket); });
  }
  job_->node_.finish(ticket, monotonicNow());
  if (error && !failure_) {
    std::rethrow_exception(error);
  }
}

void Channel::endBatch(FunctionRef<Launched()> launch) {
  Lock lock = enter();
  const std::uint64_t number = ++job_->launches_;
  std::vector<Ticket> batch;
  for (OnGpu& entry : onGpu_) {
    if (entry.launch == 0) {
      entry.launch = number;
      batch.push_back(entry.ticket);
      if (entry.ticket.transfer && lane_ != nullptr) {
        lane_->markWaited(entry.ticket.number, monotonicNow());
      }
    }
  }
  Launched launched;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { launched = launch(); });
  for (const Ticket& ticket : batch) {
    if (error && ticket == batch.front()) {
      refused(lock, ticket, error, kCausePatience);
    } else {
      track(ticket, launched);
    }
  }
  job_->dispatch(lock);
  raiseAfterLaunch(lock, error, true);
}

Channel::OnGpu* Channel::findOnGpu(const Ticket& ticket) {
  const auto found = std::find_if(onGpu_.rbegin(), onGpu_.rend(),
                                  [&](const OnGpu& entry) { return entry.ticket == ticket; });
  return found == onGpu_.rend() ? nullptr : &*found;
}

void Channel::untrack(const Ticket& ticket) {
  if (const auto found = std::ranges::find(onGpu_, ticket, &OnGpu::ticket); found != onGpu_.end()) {
    onGpu_.erase(found);
  }
}

void Channel::track(const Ticket& ticket, const Launched& launched) {
  OnGpu* entry = findOnGpu(ticket);
  if (entry == nullptr) {  // The lane has been closed.
    return;
  }
  if (launched.batched) {
    entry->launch = 0;
    if (ticket.transfer && lane_ != nullptr) {
      lane_->markWaited(ticket.number, std::nullopt);
    }
  } else if (launched.marker) {
    entry->marker = launched.marker;
    entry->stream = launched.stream;
  } else {
    untracked_ = true;
    untrack(ticket);
    leftGpu(ticket, monotonicNow());
  }
}

/// A small send can be over before its recv is made. `matched` then finishes it.
void Channel::leftGpu(const Ticket& ticket, Time now) {
  if (ticket.transfer && lane_ != nullptr && !lane_->isMatched(ticket)) {
    lane_->markWaited(ticket.number, std::nullopt);
  } else {
    job_->node_.finish(ticket, now);
  }
}

void Channel::pollGpuSoon() {
  if (!onGpu_.empty() && !std::exchange(pollingGpu_, true)) {
    Workers::instance().run([self = shared_from_this()] {
      Lock lock(self->job_->mutex_);
      self->pollGpu(lock);
    });
  }
}

/// The caller has set `pollingGpu_`.
void Channel::pollGpu(Lock& lock) {
  using State = Marker::State;
  sincePoll_ = 0;
  std::ranges::copy_if(onGpu_, std::back_inserter(polled_),
                       [](auto& e) { return e.marker != nullptr; });
  Seq collectivesDone = 0;
  std::set<Ticket> done;
  std::vector<Ticket> failed;
  bool broken = false;
  auto isBroken = hooks_.broken;
  attemptUnlocked(lock, [&] {
    broken = isBroken && (*std::exchange(isBroken, nullptr))();
    const auto isDone = [&](const OnGpu& entry) {
      const State state = entry.marker->poll();
      if (state == State::Failed) {
        failed.push_back(entry.ticket);
      }
      return state == State::Done;
    };
    const auto collectives =
        std::remove_if(polled_.begin(), polled_.end(), [&](const OnGpu& entry) {
          if (entry.ticket.transfer && isDone(entry)) {
            done.insert(entry.ticket);
          }
          return entry.ticket.transfer;
        });
    // A communicator runs its collectives in order, so the end of one is that of all before it.
    for (auto low = polled_.begin(), high = collectives; low != high;) {
      const auto middle = low + (high - low) / 2;
      if (isDone(*middle)) {
        collectivesDone = middle->ticket.number + 1;
        low = middle + 1;
      } else {
        high = middle;
      }
    }
  });
  polled_.clear();
  const Time now = monotonicNow();
  const auto ended = [&](const OnGpu& entry) {
    const Ticket& ticket = entry.ticket;
    return entry.marker && std::ranges::count(failed, ticket) == 0 &&
           (ticket.transfer ? done.contains(ticket) : ticket.number < collectivesDone);
  };
  // Work that has failed is still on the GPU until it is aborted, and may block the program there.
  for (OnGpu& entry : onGpu_) {
    if (entry.marker && !ended(entry) &&
        (broken || std::ranges::count(failed, entry.ticket) != 0)) {
      entry.marker = aborting_ ? entry.marker : nullptr;
      if (lane_ != nullptr && !lane_->isOver(entry.ticket)) {
        lane_->markBroken(entry.ticket, now, {});
      }
    }
  }
  const auto over = [&](const OnGpu& entry) {
    if (ended(entry)) {
      leftGpu(entry.ticket, now);
      return true;
    }
    return aborting_ && std::ranges::count(failed, entry.ticket) != 0;
  };
  onGpu_.erase(std::remove_if(onGpu_.begin(), onGpu_.end(), over), onGpu_.end());
  pollingGpu_ = false;
  changed_.notify_all();
  job_->dispatch(lock);
}

}  // namespace checked_nccl
