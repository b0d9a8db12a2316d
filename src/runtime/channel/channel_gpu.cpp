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
void Channel::awaitTurn(Lock& lock, const CallId& callId) {
  await(lock, callId, kForever, false, [&] {
    return failure_ || lane_ == nullptr ||
           (!launching_ && collectives_.front().seq == callId.number);
  });
  raiseIfOver(lock);
  collectives_.pop_front();
  launching_ = true;
}

void Channel::endTurn(const CallId& callId) {
  if (!callId.transfer) {
    launching_ = false;
    changed_.notify_all();
  }
}

/// Returns when a call that has been posted may be launched. `endTurn` must follow.
void Channel::admit(Lock& lock, const CallId& callId, Time patience) {
  if (!callId.transfer) {
    gate(lock, callId, patience);
    awaitTurn(lock, callId);
    return;
  }
  // A send waits for the receiver's monitor, never for its program. If there is a recv by then, the
  // two are compared before this launch, and else before that of the recv.
  if (reportDue_ || patience != Time{}) {
    await(lock, callId, reportDue_ ? kForever : std::min(patience, kGatePatience), false, [&] {
      return failure_ || lane_ == nullptr || (!reportDue_ && lane_->isOfferSeen(callId));
    });
  }
  raiseIfOver(lock);
}

void Channel::enterGpu(const CallId& callId, std::uint64_t launch) {
  onGpu_.push({callId, launch});
  if (callId.transfer) {
    lane_->markWaited(callId.number, monotonicNow());
  }
}

/// The inner backend has thrown, and launched nothing. That is often the echo of a peer's death,
/// which has a better report, so the inquiry gets `patience` to look for one.
void Channel::refused(Lock& lock, const CallId& callId, const std::exception_ptr& error,
                      Time patience) {
  std::string rejection;
  attemptUnlocked(lock, [&] { rejection = firstLine(error); });
  untrack(callId);
  if (lane_ != nullptr) {
    lane_->markBroken(callId, monotonicNow(), rejection);
    await(lock, callId, patience, false,
          [&] { return failure_ || lane_ == nullptr || lane_->isOver(callId); });
    job_->node_.finish(callId, monotonicNow());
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

void Channel::runBlocking(CallPtr call, FunctionRef<void()> run, std::optional<Time> timeout) {
  Lock lock = enter();
  const CallId callId = post(lock, std::move(call), timeout, nullptr);
  gate(lock, callId, kForever);
  awaitTurn(lock, callId);
  const std::exception_ptr error = attemptUnlocked(lock, run);
  launching_ = false;
  job_->node_.finish(callId, monotonicNow());
  changed_.notify_all();
  launchReady(lock);
  raiseAfterLaunch(lock, error, false);
}

void Channel::launchOnGpu(CallPtr call, FunctionRef<GpuLaunch()> launch, Time patience,
                          std::optional<Time> timeout,
                          std::optional<FunctionRef<SummaryPtr()>> summarise) {
  Lock lock = enter();
  const CallId callId = post(lock, std::move(call), timeout, nullptr);
  admit(lock, callId, patience);
  enterGpu(callId, ++job_->launches_);
  const bool ahead = !lane_->isMatched(callId);
  if (callId.transfer) {
    job_->dispatch(lock, this);
  }
  // NCCL blocks in a group's first collective until the peers come, which is a wait like any.
  const bool blocks = !callId.transfer && !std::exchange(connected_, true) && ahead;
  const std::uint64_t wait =
      blocks ? job_->node_.beginWait(threadId(), callId, false, monotonicNow()) : 0;
  GpuLaunch launched;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { launched = launch(); });
  if (blocks) {
    job_->node_.endWait(wait);
  }
  endTurn(callId);
  if (error) {
    refused(lock, callId, error, kCausePatience);
  } else if (summarise && lane_ != nullptr && lane_->valueChecker().owes(callId.number)) {
    audit(lock, callId, *summarise);
  } else {
    track(callId, launched);
    // A tick's worth of calls could be many, and waking a worker costs more than these few queries.
    constexpr std::size_t kCallsPerPoll = 128;
    if (launched.progress && ++sincePoll_ >= kCallsPerPoll && !std::exchange(pollingGpu_, true)) {
      pollGpu(lock);
    }
  }
  job_->dispatch(lock);
  raiseAfterLaunch(lock, error, ahead || summarise);
}

void Channel::follow(CallPtr call, const GpuLaunch& launched, Time patience) {
  Lock lock = enter();
  const CallId callId = post(lock, std::move(call), std::nullopt, nullptr);
  enterGpu(callId, ++job_->launches_);
  track(callId, launched);
  admit(lock, callId, patience);
  endTurn(callId);
  job_->dispatch(lock);
  raiseAfterLaunch(lock, nullptr, true);
}

void Channel::audit(Lock& lock, const CallId& callId, FunctionRef<SummaryPtr()> summarise) {
  SummaryPtr summary;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { summary = summarise(); });
  untrack(callId);
  if (!failure_) {
    checkingValues_.insert(callId);
    job_->node_.audit(callId, std::move(summary), monotonicNow());
    await(lock, callId, kForever, false,
          [&] { return failure_ || lane_ == nullptr || !checkingValues_.contains(callId); });
  }
  job_->node_.finish(callId, monotonicNow());
  if (error && !failure_) {
    std::rethrow_exception(error);
  }
}

void Channel::endBatch(FunctionRef<GpuLaunch()> launch) {
  Lock lock = enter();
  const std::uint64_t number = ++job_->launches_;
  std::vector<CallId> batch;
  for (OnGpu& entry : onGpu_) {
    if (entry.launch == 0) {
      entry.launch = number;
      batch.push_back(entry.callId);
      if (entry.callId.transfer && lane_ != nullptr) {
        lane_->markWaited(entry.callId.number, monotonicNow());
      }
    }
  }
  GpuLaunch launched;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { launched = launch(); });
  for (const CallId& callId : batch) {
    if (error && callId == batch.front()) {
      refused(lock, callId, error, kCausePatience);
    } else {
      track(callId, launched);
    }
  }
  job_->dispatch(lock);
  raiseAfterLaunch(lock, error, true);
}

Channel::OnGpu* Channel::findOnGpu(const CallId& callId) {
  const auto found = std::find_if(onGpu_.rbegin(), onGpu_.rend(),
                                  [&](const OnGpu& entry) { return entry.callId == callId; });
  return found == onGpu_.rend() ? nullptr : &*found;
}

void Channel::untrack(const CallId& callId) {
  if (const auto found = std::ranges::find(onGpu_, callId, &OnGpu::callId); found != onGpu_.end()) {
    onGpu_.erase(found);
  }
}

void Channel::track(const CallId& callId, const GpuLaunch& launched) {
  OnGpu* entry = findOnGpu(callId);
  if (entry == nullptr) {  // The lane has been closed.
    return;
  }
  if (launched.batched) {
    entry->launch = 0;
    if (callId.transfer && lane_ != nullptr) {
      lane_->markWaited(callId.number, std::nullopt);
    }
  } else if (launched.progress) {
    entry->progress = launched.progress;
    entry->stream = launched.stream;
  } else {
    untracked_ = true;
    untrack(callId);
    leftGpu(callId, monotonicNow());
  }
}

/// A small send can be over before its recv is made. `matched` then finishes it.
void Channel::leftGpu(const CallId& callId, Time now) {
  if (callId.transfer && lane_ != nullptr && !lane_->isMatched(callId)) {
    lane_->markWaited(callId.number, std::nullopt);
  } else {
    job_->node_.finish(callId, now);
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
  using State = GpuProgress::State;
  sincePoll_ = 0;
  std::ranges::copy_if(onGpu_, std::back_inserter(polled_),
                       [](auto& e) { return e.progress != nullptr; });
  Seq collectivesDone = 0;
  std::set<CallId> done;
  std::vector<CallId> failed;
  bool broken = false;
  auto isBroken = hooks_.broken;
  attemptUnlocked(lock, [&] {
    broken = isBroken && (*std::exchange(isBroken, nullptr))();
    const auto isDone = [&](const OnGpu& entry) {
      const State state = entry.progress->poll();
      if (state == State::Failed) {
        failed.push_back(entry.callId);
      }
      return state == State::Done;
    };
    const auto collectives =
        std::remove_if(polled_.begin(), polled_.end(), [&](const OnGpu& entry) {
          if (entry.callId.transfer && isDone(entry)) {
            done.insert(entry.callId);
          }
          return entry.callId.transfer;
        });
    // A communicator runs its collectives in order, so the end of one is that of all before it.
    for (auto low = polled_.begin(), high = collectives; low != high;) {
      const auto middle = low + (high - low) / 2;
      if (isDone(*middle)) {
        collectivesDone = middle->callId.number + 1;
        low = middle + 1;
      } else {
        high = middle;
      }
    }
  });
  polled_.clear();
  const Time now = monotonicNow();
  const auto ended = [&](const OnGpu& entry) {
    const CallId& callId = entry.callId;
    return entry.progress && std::ranges::count(failed, callId) == 0 &&
           (callId.transfer ? done.contains(callId) : callId.number < collectivesDone);
  };
  // Work that has failed is still on the GPU until it is aborted, and may block the program there.
  for (OnGpu& entry : onGpu_) {
    if (entry.progress && !ended(entry) &&
        (broken || std::ranges::count(failed, entry.callId) != 0)) {
      entry.progress = aborting_ ? entry.progress : nullptr;
      if (lane_ != nullptr && !lane_->isOver(entry.callId)) {
        lane_->markBroken(entry.callId, now, {});
      }
    }
  }
  const auto over = [&](const OnGpu& entry) {
    if (ended(entry)) {
      leftGpu(entry.callId, now);
      return true;
    }
    return aborting_ && std::ranges::count(failed, entry.callId) != 0;
  };
  onGpu_.erase(std::remove_if(onGpu_.begin(), onGpu_.end(), over), onGpu_.end());
  pollingGpu_ = false;
  changed_.notify_all();
  job_->dispatch(lock);
}

}  // namespace checked_nccl
