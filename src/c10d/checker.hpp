#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "c10d/call_cache.hpp"
#include "c10d/describer.hpp"
#include "c10d/gpu.hpp"
#include "runtime/job.hpp"

namespace checked_nccl {

struct Completion;
class ValueProbe;

/// What has to be known of an inner backend to check it.
struct Inner {
  Dialect dialect = Dialect::Other;
  c10::DeviceType device = c10::kCPU;  ///< The type that it serves; Gloo serves all at once.
  std::shared_ptr<void> owner;         ///< Kept as long as the backend: Python's needs its object.
  std::shared_ptr<Store> store;        ///< For NCCL: where the group's members claim their GPUs.
  Gpu* gpu = &Gpu::cuda();
  bool barrierWaitsForGpu = false;  ///< It serves the CPU in a group that stands in for NCCL.
};

/// The path of every call of one inner backend, from its arguments to its Work. Thread-safe.
class Checker {
 public:
  /// Makes a call on the inner backend. For a recv, it is told whose message it was matched with.
  using Start = std::function<WorkPtr(c10d::Backend&, Rank)>;

  Checker(std::shared_ptr<Channel> channel, Inner inner, std::size_t index);

  const std::shared_ptr<Channel>& channel() const { return channel_; }
  const Inner& inner() const { return inner_; }

  /// `now` makes the call with the caller's arguments. `later` copies them, for a deferred launch.
  WorkPtr run(const BackendPtr& backend, const Operands& operands, FunctionRef<WorkPtr()> now,
              FunctionRef<Start()> later);

  /// For a call that blocks, and has no Work.
  void runBlocking(Op op, std::chrono::milliseconds timeout, FunctionRef<void()> now);

  void startBatch();
  WorkPtr endBatch(FunctionRef<WorkPtr()> now);

 private:
  class CpuAttempt;

  CallPtr describe(const Operands& operands, const Caller& caller, c10::DeviceType device,
                   bool queued);
  std::unique_ptr<ValueProbe> probeValues(const Operands& operands, const Caller& caller,
                                          const Call& call);
  WorkPtr enqueue(const Operands& operands, const Caller& caller, CallPtr call,
                  FunctionRef<WorkPtr()> now);
  const std::shared_ptr<Completion>& completionFor(const Call& call);
  const Settings& settings() const { return channel_->job()->settings(); }

  const std::shared_ptr<Channel> channel_;
  const Inner inner_;
  const std::size_t index_;
  const Describer describer_;
  CallCache calls_;
  std::atomic<std::uint64_t> collectives_ = 0;
  std::atomic<bool> gpuClaimed_ = false;
  std::atomic<bool> batching_ = false;
  std::mutex mutex_;  ///< Guards the rest.
  std::optional<c10::Device> batchDevice_;
  std::map<std::pair<Op, Rank>, std::shared_ptr<Completion>> completions_;
  std::map<std::pair<Op, Rank>, std::uint64_t> messages_;
};

}  // namespace checked_nccl
