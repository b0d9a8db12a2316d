// Calls that are launched on their own thread, and that a GPU then runs in its own time.

#include <algorithm>
#include <set>
#include <utility>

#include "runtime/channel.hpp"
#include "runtime/job.hpp"
#include "runtime/process.hpp"
#include "runtime/unlocked.hpp"
#include "runtime/workers.hpp"

namespace checked_nccl {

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

void Channel::agreeOnCreation(Store* store, const std::string& name, const GpuClaim& gpu) {
  CallPtr call =
      store != nullptr ? job_->claim(*store, name, members_) : job_->noteCreation(name, members_);
  pass(store != nullptr ? job_->claimGpu(*store, group_, gpu, std::move(call)) : call, [] {});
}

void Channel::enqueue(CallPtr call, FunctionRef<Launched()> launch, Time patience,
                      std::optional<Time> timeout,
                      std::optional<FunctionRef<SummaryPtr()>> summarise) {
  Lock lock = enter();
  const Ticket ticket = post(lock, std::move(call), timeout, nullptr);
  if (!ticket.transfer) {
    gate(lock, ticket, patience);
    awaitTurn(lock, ticket);
  } else if (misfit_) {
    await(lock, ticket, kForever, false, [&] { return failure_ || lane_ == nullptr; });
    raiseIfOver(lock);
  }
  onGpu_.push({ticket, ++job_->launches_});
  const bool ahead = !lane_->isMatched(ticket);
  if (ticket.transfer) {
    lane_->markWaited(ticket.number, monotonicNow());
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
  if (!ticket.transfer) {
    launching_ = false;
    changed_.notify_all();
  }
  if (error) {
    std::string rejection;
    attemptUnlocked(lock, [&] { rejection = firstLine(error); });
    if (lane_ != nullptr) {
      lane_->markBroken(ticket, monotonicNow(), rejection);
      job_->node_.finish(ticket, monotonicNow());
    }
    untrack(ticket);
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
    track(ticket, launched);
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
  attemptUnlocked(lock, [&] {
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
  const auto over = [&](const OnGpu& entry) {
    const Ticket& ticket = entry.ticket;
    if (std::ranges::count(failed, ticket) != 0) {
      if (lane_ != nullptr && !lane_->isOver(ticket)) {
        lane_->markBroken(ticket, now, {});
      }
      return true;
    }
    const bool ended =
        entry.marker && (ticket.transfer ? done.contains(ticket) : ticket.number < collectivesDone);
    if (ended) {
      leftGpu(ticket, now);
    }
    return ended;
  };
  onGpu_.erase(std::remove_if(onGpu_.begin(), onGpu_.end(), over), onGpu_.end());
  pollingGpu_ = false;
  changed_.notify_all();
  job_->dispatch(lock);
}

}  // namespace checked_nccl
