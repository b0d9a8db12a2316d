// The part of the Enforcer that decides what becomes of a failed lane's work on the GPU.

#include "os/exit_handler.hpp"
#include "runtime/enforce/enforcer.hpp"

namespace checked_nccl {
namespace {

/// Whether a call from before the fault is on the GPU, and may yet finish.
bool runsEarlierCall(const Enforcer::Guard& guard) {
  return std::ranges::any_of(guard.queue.entries(), [&](const GpuQueue::Entry& entry) {
    return entry.launch != 0 && !guard.lane.isOver(entry.call);
  });
}

}  // namespace

Enforcer::Guard& Enforcer::add(Lane& lane, GpuQueue& queue, Time backendTimeout) {
  return guards_
      .emplace(lane.spec().id, Guard{lane, queue, backendTimeout,
                                     !lane.spec().device.empty() && lane.spec().device != "cpu"})
      .first->second;
}

void Enforcer::noteFailure(Guard& guard, bool ranAhead) {
  const ReportPtr& report = guard.lane.failure().report;
  guard.failed = true;
  guard.ownCallFailed = guard.ownCallFailed || report->ofState;
  guard.launchedBeforeFailure = guard.queue.untracked() && ranAhead;
  if (guard.hooks.failed) {
    lackingStacks_.emplace_back([failed = std::exchange(guard.hooks.failed, nullptr),
                                 report](bool stacks) { failed(report, stacks); });
    dumpOnWorker(lackingStacks_.back(), false);
  }
}

void Enforcer::dumpOnWorker(const Dump& dump, bool stacks) {
  dumps_.run([dump, stacks] { dump(stacks); }, std::chrono::seconds(5));
}

Enforcer::GpuWork Enforcer::workOf(const Guard& guard) {
  const auto launched = [](const GpuQueue::Entry& entry) { return entry.launch != 0; };
  if ((guard.queue.untracked() && guard.launchedBeforeFailure) ||
      std::ranges::any_of(guard.queue.entries(), launched)) {
    return GpuWork::Launched;
  }
  return guard.queue.entries().empty() ? GpuWork::None : GpuWork::InOpenBatch;
}

bool Enforcer::isUnseen(const Guard& guard) const {
  return guard.launchedBeforeFailure && !delivered(guard.lane.failure().report);
}

/// Fails the groups with unfinished calls that were launched with or after a failed call of this
/// lane. If this rank is `leaving`, all its calls in a failed lane count as failed.
void Enforcer::failLaterLaunches(const Guard& guard, bool leaving) {
  const auto first = std::ranges::find_if(guard.queue.entries(), [&](const GpuQueue::Entry& entry) {
    return entry.launch != 0 &&
           (leaving || (guard.launchedBeforeFailure && guard.lane.isOver(entry.call)));
  });
  if (!guard.lane.failed() || first == guard.queue.entries().end()) {
    return;
  }
  const ReportPtr report = guard.lane.failure().report;
  for (const auto& [id, other] : guards_) {
    const auto later = std::ranges::find_if(
        other.queue.entries(), [&](auto& entry) { return entry.launch >= first->launch; });
    // What the program has launched since it got the error is its own affair.
    if (later == other.queue.entries().end() ||
        (delivered(report) && later->launch > deliveredAt_.at(report->id))) {
      continue;
    }
    monitor_.node().abortBarrier().noteWork(id);
    if (!other.lane.failed()) {
      RARE_BRANCH("a group fails because its call is queued behind a failed one");
      monitor_.node().failBehind(other.lane, later->call, report, monotonicNow());
    }
  }
}

void Enforcer::advance(Guard& guard, bool leaving, Time now) {
  // Added to `exitAfter` before this rank aborts without a peer's word. It covers the delay until
  // the peer has the error report, and the time that its process takes to end.
  constexpr Time kPeerLag = std::chrono::seconds(2);
  // The peers of a rank that leaves a healthy lane have yet to ask, and to find out what is wrong.
  constexpr Time kDiscovery = std::chrono::seconds(8);
  failLaterLaunches(guard, leaving);
  const Lane& lane = guard.lane;
  AbortBarrier& barrier = monitor_.node().abortBarrier();
  const Time exitAfter = monitor_.settings().exitAfter;
  const Time deadline = (lane.failed() ? lane.failure().at : now + kDiscovery) +
                        (exitAfter != Time{} ? exitAfter + kPeerLag : kForever);
  const GpuWork work = workOf(guard);
  if (work == GpuWork::InOpenBatch && !leaving) {
    RARE_BRANCH("a lane fails while a batch is open, which will yet be launched");
  } else if (work != GpuWork::Launched) {
    if (lane.failed() && guard.onGpu) {
      barrier.markReady(lane, deadline);
    }
  } else if (leaving ||
             (guard.launchedBeforeFailure && !isUnseen(guard) && !runsEarlierCall(guard))) {
    barrier.noteWork(lane.spec().id);
    barrier.markReady(lane, deadline);
    if (guard.hooks.abort) {
      aborts_.emplace_back([abort = std::exchange(guard.hooks.abort, nullptr),
                            busy = process_exit::skipTeardown()] { abort(); });
      abortCause_ = abortCause_ ? abortCause_ : lane.failure().report;
    }
    guard.queue.noteAborting();
  }
}

/// Ends the process if the error does not reach the program in time.
void Enforcer::enforceDeadline(Guard& guard, Time now) {
  const Lane::Failure& failure = guard.lane.failure();
  const Time exitAfter = monitor_.settings().exitAfter;
  // The peers are about to abort, which would also release the calls from before the fault.
  if (exitAfter != Time{} && now >= failure.at + exitAfter && runsEarlierCall(guard)) {
    guard.lane.fail(failure.report, 0, now);
  }
  if (!isUnseen(guard)) {
    return;
  }
  monitor_.reporter().print(failure.report);
  if (exitAfter == Time{} || workOf(guard) != GpuWork::Launched) {
    return;
  }
  // After the backend's own timeout, torch aborts the work or crashes the process.
  const Time torchActs =
      failure.firstExpiry + (guard.backendTimeout - guard.lane.spec().timeout) + guard.hooks.grace;
  if (now >= failure.at + exitAfter) {
    endProcess(failure.report, cat("after ", seconds(exitAfter), " (CHECKED_NCCL_EXIT_S)."), now);
  } else if (now >= torchActs - std::min(kExitLead, guard.backendTimeout / 4)) {
    endProcess(failure.report, "before torch's own timeout.", now);
  }
}

void Enforcer::startAborts(Time delay) {
  abortCause_.reset();
  for (std::function<void()>& abort : std::exchange(aborts_, {})) {
    monitor_.log("aborting a failed backend");
    if (delay >
        kForever / 2) {  // It is kept, since the last to let go of a backend would abort it.
      std::ignore = new std::function<void()>(std::move(abort));
    } else {
      Threads::run(Task::Gpu, [delay, abort = std::move(abort)] {
        sleepFor(delay);
        abort();
      });
    }
  }
}

void Enforcer::describe(Status& status) {
  status.holdsAborts = monitor_.node().abortBarrier().holdsAborts();
  status.stuckBehind = abortCause_;
  for (const auto& [id, guard] : guards_) {
    status.stuckBehind = isUnseen(guard) ? guard.lane.failure().report : status.stuckBehind;
  }
}

std::exception_ptr Enforcer::remove(Lock& lock, Id lane, const ReportPtr& failure, bool abort) {
  // The hooks hold the inner backend, whose end may take the GIL.
  auto removed = guards_.extract(lane);
  const bool onGpu = removed.mapped().onGpu;
  const bool unseen = failure && !delivered(failure) && removed.mapped().ownCallFailed;
  if (failure && !delivered(failure)) {
    monitor_.reporter().print(failure);
    deliver(lock, failure);
  }
  std::vector<Dump> unraised = std::exchange(lackingStacks_, {});
  lock.unlocked([&] {
    dumps_.await();
    if (auto& hook = removed.mapped().hooks.abort; abort && hook) {
      onGpu ? runUntilExit(std::move(hook)) : Threads::run(Task::Gpu, std::move(hook));
    }
    unraised.clear();
    removed = {};
  });
  return unseen ? errorOf(failure) : nullptr;
}

}  // namespace checked_nccl
