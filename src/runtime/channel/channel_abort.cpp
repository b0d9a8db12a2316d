// When work that is stuck on a GPU is aborted. That lets it, all that is queued behind it and its
// peers' work go on with incomplete data, so it waits until every program that is touched knows.

#include <algorithm>
#include <utility>

#include "os/exit_handler.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"

namespace checked_nccl {
namespace {

/// For a peer to learn of a fault that this rank knows, and to go once its time is up.
constexpr Time kPeerLag = std::chrono::seconds(2);

}  // namespace

bool Channel::blocksGpu() const {
  return (untracked_ && ranAhead_) ||
         std::ranges::any_of(onGpu_, [](const OnGpu& entry) { return entry.launch != 0; });
}

/// Fails the groups with unfinished calls that were launched after a failed one of this channel.
void Channel::failLaterLaunches(Time now) {
  if (!ranAhead_ || told_ || lane_ == nullptr) {
    return;
  }
  const auto first = std::ranges::find_if(
      onGpu_, [&](const OnGpu& entry) { return entry.launch != 0 && lane_->isOver(entry.callId); });
  if (first == onGpu_.end()) {
    return;
  }
  for (const auto& [id, other] : job_->channels_) {
    const auto later = std::ranges::find_if(
        other->onGpu_, [&](const OnGpu& entry) { return entry.launch > first->launch; });
    if (later != other->onGpu_.end() && other->lane_ != nullptr && !other->lane_->failure()) {
      job_->node_.failBehind(*other->lane_, later->callId, failure_, now);
    }
  }
}

/// Tells the peers if this rank can take their aborts, and asks for its own if that is needed.
void Channel::markReadyToAbort(Time now, bool leaving) {
  if (lane_ == nullptr || !(failure_ || leaving)) {
    return;
  }
  if (!blocksGpu()) {
    const std::string& device = lane_->spec().device;
    if (failure_ && !device.empty() && device != "cpu") {
      job_->node_.markReadyToAbort(*lane_, Time{});
    }
  } else if (leaving || (told_ && ranAhead_)) {
    // A peer that has not answered by then has been ended.
    const Time exitAfter = job_->settings().exitAfter;
    const Time since = failure_ ? lane_->failedAt() : now;
    job_->node_.markReadyToAbort(*lane_,
                                 since + (exitAfter != Time{} ? exitAfter + kPeerLag : kForever));
    if (hooks_.abort) {
      job_->aborts_.emplace_back([abort = std::exchange(hooks_.abort, nullptr),
                                  busy = process_exit::skipTeardown()] { abort(); });
    }
    aborting_ = true;
  }
}

}  // namespace checked_nccl
