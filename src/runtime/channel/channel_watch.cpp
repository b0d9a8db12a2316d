// What the monitor thread does for threads that are blocked outside this library.

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/base/text.hpp"
#include "os/signals.hpp"
#include "os/workers.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

/// Enough for a tick and a farewell.
constexpr Time kExitLead = std::chrono::seconds(1);

}  // namespace

/// Work that was launched ahead of a fault can block the program where no error reaches it.
void Channel::watch(Time now) {
  if (!unsettled_.empty()) {
    settleBacklog();
  }
  pollGpuSoon();
  // The report may have reached the program by another group, before it failed this one.
  told_ = told_ || (failure_ && job_->reporter_.delivered(failure_));
  failLaterLaunches(now);
  markReadyToAbort(now, false);
  if (!ranAhead_ || told_) {
    return;
  }
  job_->reporter_.print(failure_);
  const Time exitAfter = job_->settings().exitAfter;
  if (exitAfter == Time{} || lane_ == nullptr || !blocksGpu()) {
    return;
  }
  // After the backend's own timeout, torch aborts the work or crashes the process.
  const Time timeout = lane_->spec().timeout;
  const Time torchActs = lane_->firstExpiry() + (backendTimeout_ - timeout) + hooks_.grace;
  if (now >= lane_->failedAt() + exitAfter) {
    job_->abandonProcess(failure_, cat("after ", seconds(exitAfter), " (CHECKED_NCCL_EXIT_S)."));
  } else if (now >= torchActs - std::min(kExitLead, backendTimeout_ / 4)) {
    job_->abandonProcess(failure_, "before torch's own timeout.");
  }
}

void Channel::watchInterrupt() {
  const auto oldest = open_.empty() ? std::nullopt : std::optional(open_.begin()->first);
  const bool stalled = std::exchange(oldestAtLastTick_, oldest) == oldest && oldest;
  const std::vector<CallId> awaited = stalled ? awaitedFutures() : std::vector<CallId>{};
  const auto main = std::ranges::find(awaited, std::int64_t{::getpid()},
                                      [&](const CallId& t) { return open_.at(t)->thread_; });
  const bool wanted = main != awaited.end();
  if ((std::exchange(watchingInterrupt_, wanted) || wanted) && interruption::watch(wanted) &&
      wanted) {
    Workers::instance().run([operation = open_.at(*main)] {
      if (interpreter().interruptRaises()) {
        operation->interrupt();
      }
    });
  }
}

/// A wait on a future never enters this library, but the kernel knows what a thread sleeps on.
std::vector<CallId> Channel::awaitedFutures() const {
  constexpr std::size_t kMostProbed = 64;
  std::vector<CallId> awaited;
  std::map<std::int64_t, std::uintptr_t> sleepers;
  std::size_t probed = 0;
  for (auto entry = open_.begin(); entry != open_.end() && ++probed <= kMostProbed; ++entry) {
    const Operation& operation = *entry->second;
    const std::span<const std::byte> future = operation.future();
    if (future.empty()) {
      continue;
    }
    const auto [sleeper, fresh] = sleepers.try_emplace(operation.thread_);
    sleeper->second = fresh ? sleepAddress(operation.thread_) : sleeper->second;
    if (sleeper->second - reinterpret_cast<std::uintptr_t>(future.data()) < future.size()) {
      awaited.push_back(entry->first);
    }
  }
  return awaited;
}

void Channel::describe(Status& status) {
  for (const CallId& callId : awaitedFutures()) {
    if (std::optional<Wait> wait = job_->node_.describeWait(open_.at(callId)->thread_, callId)) {
      status.waits.push_back(std::move(*wait));
    }
  }
  constexpr std::size_t kMostListed = 16;
  for (std::size_t i = 0; i < std::min(onGpu_.size(), kMostListed); ++i) {
    const OnGpu& entry = onGpu_[i];
    if (auto wait = entry.launch != 0 ? job_->node_.describeWait(0, entry.callId) : std::nullopt) {
      wait->launch = entry.launch;
      wait->stream = entry.stream;
      status.queue.push_back(std::move(*wait));
    }
  }
}

}  // namespace checked_nccl
