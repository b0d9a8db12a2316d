// A CUDA graph, whose calls may be of several lanes and reach the GPU in one launch.

#include <algorithm>
#include <utility>

#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"

namespace checked_nccl {

void Channel::replay(std::span<const Recorded> calls, FunctionRef<GpuLaunch()> launch,
                     Time patience) {
  Job& job = *calls.front().channel->job_;
  Lock lock = job.enter();
  std::vector<Channel*> channels;
  for (const auto& [channel, call] : calls) {
    if (channel->job_.get() != &job) {  // A process has one job at a time, so one of these is over.
      std::rethrow_exception(destroyedError());
    }
    if (std::ranges::count(channels, channel.get()) == 0) {
      channel->raiseIfClosing(lock);
      channels.push_back(channel.get());
    }
  }
  // All votes go out before any gate, since a peer may make these calls one by one.
  std::vector<Posted> posted;
  for (const auto& [channel, call] : calls) {
    posted.push_back({channel.get(), channel->post(lock, call, std::nullopt, nullptr)});
  }
  try {
    for (const auto& [channel, callId] : posted) {
      channel->admit(lock, callId, patience);
      channel->endTurn(callId);
    }
    std::ranges::for_each(channels, [&](Channel* channel) { channel->raiseIfOver(lock); });
  } catch (const std::exception&) {
    withdraw(lock, posted);
    throw;
  }
  const std::uint64_t number = ++job.launches_;
  for (const auto& [channel, callId] : posted) {
    channel->enterGpu(callId, number);
  }
  job.dispatch(lock);
  GpuLaunch launched;
  const std::exception_ptr error = attemptUnlocked(lock, [&] { launched = launch(); });
  if (error) {
    for (const auto& [channel, callId] : posted) {
      channel->refused(lock, callId, error, Time{});
    }
  }
  for (Channel* channel : channels) {
    for (auto entry = channel->onGpu_.rbegin();
         entry != channel->onGpu_.rend() && entry->launch >= number; ++entry) {
      if (entry->launch == number) {
        entry->progress = launched.progress;
        entry->stream = launched.stream;
      }
    }
  }
  job.dispatch(lock);
  std::ranges::for_each(channels, [&](Channel* own) { own->raiseAfterLaunch(lock, error, true); });
}

/// The graph will not run. Peers in its sound lanes have been promised its calls, so those fail
/// too.
void Channel::withdraw(Lock& lock, std::span<const Posted> posted) {
  Job& job = *posted.front().channel->job_;
  const auto failed =
      std::ranges::find_if(posted, [](auto& call) { return call.channel->failure_ != nullptr; });
  for (const auto& [channel, callId] : posted) {
    Lane* lane = channel->lane_;
    if (lane == nullptr || lane->failure()) {
      continue;
    }
    if (failed != posted.end()) {
      job.node_.failBehind(*lane, callId, failed->channel->failure_, monotonicNow());
    } else {
      channel->leaveLine(callId);
      lane->markBroken(callId, monotonicNow(), "another group of this CUDA graph was destroyed");
      job.node_.finish(callId, monotonicNow());
    }
  }
  job.dispatch(lock);
}

}  // namespace checked_nccl
