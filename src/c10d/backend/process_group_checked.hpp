#pragma once

#include <memory>

#include "c10d/backend/barrier_router.hpp"
#include "c10d/backend/checked_calls.hpp"

namespace checked_nccl {

/// Checks every call of one inner backend against the other ranks' before it runs.
///
/// As thread-safe as the inner backend: calls from several threads are taken in some order.
class ProcessGroupChecked final : public CheckedCalls {
 public:
  using CheckedCalls::CheckedCalls;
  ~ProcessGroupChecked() override;

  const std::shared_ptr<Channel>& channel() const { return checker_->channel(); }
  Checker& checker() { return *checker_; }

  /// From now on a BarrierRouter takes the barriers of these two, which serve one group.
  static void shareBarriers(ProcessGroupChecked& cpu, ProcessGroupChecked& gpu);
  bool sharesBarriers() const { return router_ && router_->whole(); }

  /// A barrier on this very backend.
  WorkPtr ownBarrier(const c10d::BarrierOptions& options, GpuChoice gpuChoice);

  /// Checks the `split` that is to follow, so that the group's other backends need not go first.
  void announceSplit(const std::vector<int>& ranks, std::chrono::milliseconds timeout);

  void extendTimeout(std::chrono::milliseconds extra) {
    channel()->extendTimeout(clampedTime(extra));
  }

  /// `begin` makes the inner backend simulate this thread's calls.
  void beginSimulating(FunctionRef<void()> begin);
  void endSimulating() { checker_->setSimulating(false); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void shutdown() override;
  void abort() override;

  BackendPtr merge(const c10::intrusive_ptr<c10d::Store>& store,
                   const c10::intrusive_ptr<Options>& options, const int& rank,
                   const int& size) override {
    noteGap({Check::Children, "merged_group"_finding, "a merged group has ranks of another job"});
    return inner_->merge(store, options, rank, size);
  }
#ifdef HAS_Backend_shrink
  bool supportsShrinking() const override { return inner_->supportsShrinking(); }
  BackendPtr shrink(const std::vector<int64_t>& excluded, int flags,
                    const c10::intrusive_ptr<Options>& options) override;
#endif
#ifdef HAS_Backend_addEphemeralTimeout
  void addEphemeralTimeout(const std::chrono::milliseconds& extra) override {
    inner_->addEphemeralTimeout(extra);
    extendTimeout(extra);
  }
#endif
#ifdef HAS_Backend_startTimeEstimate
  void startTimeEstimate() override {
    beginSimulating([&] { inner_->startTimeEstimate(); });
  }
  float endTimeEstimate() override {
    endSimulating();
    return inner_->endTimeEstimate();
  }
#endif

 private:
  Channel::Closed leave(const std::optional<Raised>& raised, Stack at,
                        std::optional<FunctionRef<void()>> shutdown = {});
  /// Leaves as after an exception. `abortInner` runs only if the backend has no work and no error.
  void giveUp(FunctionRef<void()> abortInner);

  void noteGap(const Gap& gap) {
    interpreter().unlocked([&] { channel()->noteGap(gap); });
  }

  std::shared_ptr<BarrierRouter> router_;
  std::optional<std::vector<int>> announcedSplit_;
};

}  // namespace checked_nccl
