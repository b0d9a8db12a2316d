#pragma once

#include <memory>

#include "c10d/backend/barrier_router.hpp"
#include "c10d/backend/checker.hpp"
#include "c10d/backend/forwarding_backend.hpp"

namespace checked_nccl {

/// Checks every call of one inner backend against the other ranks' before it runs.
///
/// As thread-safe as the inner backend: calls from several threads are taken in some order.
class ProcessGroupChecked final : public ForwardingBackend {
 public:
  ProcessGroupChecked(BackendPtr backend, std::shared_ptr<Channel> channel, BackendTraits traits);
  ProcessGroupChecked(const ProcessGroupChecked&) = delete;
  ProcessGroupChecked& operator=(const ProcessGroupChecked&) = delete;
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

  void extendTimeout(std::chrono::milliseconds extra) override;

  /// `begin` makes the inner backend simulate this thread's calls.
  void beginSimulating(FunctionRef<void()> begin) override;
  void endSimulating() override { checker_->setSimulating(false); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                        std::vector<int64_t>& inputSplits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void shutdown() override;
  void abort() override;

 private:
  WorkPtr checkedGatherSingle(GatherSingle method, at::Tensor& output, at::Tensor& input,
                              const c10d::GatherOptions& options) override;

  /// Checks a call, and makes it as `method` of the inner backend with these arguments.
  template <typename Method, typename... Arguments>
  WorkPtr run(Operands operands, Method method, Arguments&... arguments);
  Channel::Closed leave(const std::optional<Raised>& raised, Stack at,
                        std::optional<FunctionRef<void()>> shutdown = {});

  int tagFor(int given);
  void noteGap(const Gap& gap) override {
    interpreter().unlocked([&] { channel()->noteGap(gap); });
  }

  std::optional<Checker> checker_;  ///< Empty only in the destructor.
  std::shared_ptr<BarrierRouter> router_;
  std::optional<std::vector<int>> announcedSplit_;
};

}  // namespace checked_nccl
