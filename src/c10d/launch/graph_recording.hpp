#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "c10d/cuda/gpu.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

/// The calls in one CUDA graph. They take their numbers, and are checked, each time that it is
/// replayed. Thread-safe.
class GraphRecording {
 public:
  /// For the capture that has just begun on the current stream. It takes calls as long as it lives.
  static std::shared_ptr<GraphRecording> begin(Gpu& gpu);

  /// That of the capture on the device's current stream. Null if nobody will tell of its replays.
  static std::shared_ptr<GraphRecording> find(Gpu& gpu, c10::Device device);

  explicit GraphRecording(Gpu& gpu) : gpu_(gpu) {}

  void add(const std::shared_ptr<Channel>& channel, CallPtr call, c10::Device device);
  bool empty();

  /// Checks the calls, and has `launch` replay the graph.
  void replay(const Caller& caller, FunctionRef<void()> launch);

 private:
  using Calls = std::vector<GpuLauncher::Replayed>;

  std::shared_ptr<const Calls> callsFor(const Caller& caller);

  Gpu& gpu_;
  std::mutex mutex_;  ///< Guards the rest.
  Calls captured_;
  std::optional<c10::Device> device_;
  Caller lastCaller_;
  std::shared_ptr<const Calls> lastCalls_;  ///< `captured_`, as made by `lastCaller_`.
};

}  // namespace checked_nccl
