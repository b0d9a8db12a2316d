#include "c10d/launch/graph_recording.hpp"

#include <map>
#include <utility>

#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

struct Recordings {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<GraphRecording>> byCapture;
};

/// A peer may make the same call eagerly, or from another graph, so sites are not compared.
CallPtr replayed(const Call& captured, const SitePtr& site, const ContextPtr& context) {
  Call call = captured;
  call.site = site;
  const Stack& stack = captured.site->stack;
  call.purpose = {.text = stack.empty() ? "" : "captured at " + place(stack)};
  call.options.anyLabel =
      call.options.anyLabel || !call.options.label.empty();  // It is that of the capture's step.
  call.options.label = context ? context->options.label : "";
  call.options.unchecked = call.options.unchecked || (context && context->options.unchecked);
  return std::make_shared<const Call>(std::move(call));
}

}  // namespace

std::shared_ptr<GraphRecording> GraphRecording::begin(Gpu& gpu) {
  auto recording = std::make_shared<GraphRecording>(gpu);
  const std::optional<c10::Device> device = gpu.current();
  if (const std::uint64_t id = device ? gpu.captureId(*device) : 0) {
    auto& all = perProcess<Recordings>();
    const std::scoped_lock lock(all.mutex);
    std::erase_if(all.byCapture, [](const auto& entry) { return entry.second.expired(); });
    all.byCapture[id] = recording;
  }
  return recording;
}

std::shared_ptr<GraphRecording> GraphRecording::find(Gpu& gpu, c10::Device device) {
  const std::uint64_t id = gpu.captureId(device);
  auto& all = perProcess<Recordings>();
  const std::scoped_lock lock(all.mutex);
  const auto found = all.byCapture.find(id);
  return found == all.byCapture.end() ? nullptr : found->second.lock();
}

void GraphRecording::add(const std::shared_ptr<Channel>& channel, CallPtr call,
                         c10::Device device) {
  const std::scoped_lock lock(mutex_);
  captured_.push_back({{channel, &channel->gpu()}, std::move(call)});
  device_ = device;
  lastCalls_ = nullptr;
}

bool GraphRecording::empty() {
  const std::scoped_lock lock(mutex_);
  return captured_.empty();
}

std::shared_ptr<const GraphRecording::Calls> GraphRecording::callsFor(const Caller& caller) {
  const std::scoped_lock lock(mutex_);
  if (!lastCalls_ || caller.site != lastCaller_.site || caller.context != lastCaller_.context) {
    const SitePtr site =
        makeSite(caller.site->stack, {.via = "a CUDA graph's replay", .exempt = true});
    Calls calls;
    for (const auto& [launcher, call] : captured_) {
      calls.push_back({launcher, replayed(*call, site, caller.context)});
    }
    lastCalls_ = std::make_shared<const Calls>(std::move(calls));
    lastCaller_ = caller;
  }
  return lastCalls_;
}

void GraphRecording::replay(const Caller& caller, FunctionRef<void()> launch) {
  const std::shared_ptr<const Calls> calls = callsFor(caller);
  GpuLauncher::replay(*calls, [&](const GpuTicket&) {
    if (gpu_.capturing(*device_)) {
      return launch(), GpuLaunch{};
    }
    GpuMark start = gpu_.mark(*device_, false);
    launch();
    return GpuLaunch{gpu_.mark(*device_, false).progress, std::move(start),
                     GpuLaunch::Form::Replay};
  });
}

}  // namespace checked_nccl
