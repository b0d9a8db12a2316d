#include "runtime/channel/abort_policy.hpp"

#include "core/base/timing.hpp"
#include "os/exit_handler.hpp"

namespace checked_nccl {

void AbortPolicy::noteFailure(const ReportPtr& report, bool ranAhead) {
  launchedBeforeFailure_ = queue_.untracked() && ranAhead;
  if (hooks_.failed) {
    monitor_.aborts().addDump([failed = std::exchange(hooks_.failed, nullptr),
                               report](bool stacks) { failed(report, stacks); });
  }
}

AbortPolicy::GpuWork AbortPolicy::work() const {
  const auto launched = [](const GpuQueue::Entry& entry) { return entry.launch != 0; };
  if ((queue_.untracked() && launchedBeforeFailure_) ||
      std::ranges::any_of(queue_.entries(), launched)) {
    return GpuWork::Launched;
  }
  return queue_.entries().empty() ? GpuWork::None : GpuWork::InOpenBatch;
}

bool AbortPolicy::runsEarlierCall(const Lane& lane) const {
  return std::ranges::any_of(queue_.entries(), [&](const GpuQueue::Entry& entry) {
    return entry.launch != 0 && !lane.isOver(entry.call);
  });
}

void AbortPolicy::failLaterLaunches(const Lane& lane, bool leaving) {
  const auto first = std::ranges::find_if(queue_.entries(), [&](const GpuQueue::Entry& entry) {
    return entry.launch != 0 && (leaving || (launchedBeforeFailure_ && lane.isOver(entry.call)));
  });
  if (lane.failed() && first != queue_.entries().end()) {
    for (const auto& [id, listener] : monitor_.listeners()) {
      listener->failLaunchesFrom(first->launch, lane.failure().report);
    }
  }
}

void AbortPolicy::advance(const Lane& lane, bool leaving, Time now) {
  // Added to `exitAfter` before this rank aborts without a peer's word. It covers the delay until
  // the peer has the verdict, and the time that its process takes to end.
  constexpr Time kPeerLag = std::chrono::seconds(2);
  // The peers of a rank that leaves a sound lane have yet to ask, and to find out what is wrong.
  constexpr Time kDiscovery = std::chrono::seconds(8);
  failLaterLaunches(lane, leaving);
  AbortBarrier& barrier = monitor_.node().abortBarrier();
  const std::string& device = lane.spec().device;
  const Time exitAfter = monitor_.settings().exitAfter;
  const Time deadline = (lane.failed() ? lane.failure().at : now + kDiscovery) +
                        (exitAfter != Time{} ? exitAfter + kPeerLag : kForever);
  const GpuWork onGpu = work();
  if (onGpu == GpuWork::InOpenBatch && !leaving) {
    RARE_BRANCH("a lane fails while a batch is open, which will yet be launched");
  } else if (onGpu != GpuWork::Launched) {
    if (lane.failed() && !device.empty() && device != "cpu") {
      barrier.markReady(lane, deadline);
    }
  } else if (leaving ||
             (launchedBeforeFailure_ && programHasError(lane) && !runsEarlierCall(lane))) {
    barrier.noteWork(lane.spec().id);
    barrier.markReady(lane, deadline);
    if (hooks_.abort) {
      monitor_.aborts().addAbort([abort = std::exchange(hooks_.abort, nullptr),
                                  busy = process_exit::skipTeardown()] { abort(); },
                                 lane.failure().report);
    }
    queue_.noteAborting();
  }
}

void AbortPolicy::enforceDeadline(Lane& lane, Time backendTimeout, Time now) {
  const Lane::Failure& failure = lane.failure();
  const Time exitAfter = monitor_.settings().exitAfter;
  // The peers are about to abort, which would also release the calls from before the fault.
  if (exitAfter != Time{} && now >= failure.at + exitAfter && runsEarlierCall(lane)) {
    lane.fail(failure.report, 0, now);
  }
  if (!unseenFailure(lane)) {
    return;
  }
  monitor_.reporter().print(failure.report);
  if (exitAfter == Time{} || work() != GpuWork::Launched) {
    return;
  }
  // After the backend's own timeout, torch aborts the work or crashes the process.
  const Time torchActs =
      failure.firstExpiry + (backendTimeout - lane.spec().timeout) + hooks_.grace;
  const bool due = now >= failure.at + exitAfter;
  if (due || now >= torchActs - std::min(kExitLead, backendTimeout / 4)) {
    monitor_.processExit().begin(failure.report,
                                 due ? cat("after ", seconds(exitAfter), " (CHECKED_NCCL_EXIT_S).")
                                     : "before torch's own timeout.",
                                 now);
    monitor_.aborts().dumpStacksOnWorker();
  }
}

}  // namespace checked_nccl
