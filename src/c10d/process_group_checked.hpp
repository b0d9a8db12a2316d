#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>

#include "c10d/compat.hpp"
#include "c10d/describer.hpp"
#include "runtime/job.hpp"

namespace checked_nccl {

struct Completion;

/// Lets the rendezvous use a c10d Store.
class StoreAdapter final : public Store {
 public:
  explicit StoreAdapter(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) override;
  std::string claim(const std::string& key, const std::string& value) override;

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

/// Adds the caller's site, label and purpose to a call.
CallPtr attribute(Call call, const Channel& channel);

/// Checks every call of one inner backend against the other ranks' before it runs.
///
/// As thread-safe as the inner backend: calls from several threads are taken in some order.
class ProcessGroupChecked final : public ForwardingBackend {
 public:
  /// `device` is the type of device that the inner backend serves; Gloo serves all at once.
  /// `owner` is kept for as long as the inner backend is: one written in Python needs its object.
  ProcessGroupChecked(BackendPtr inner, std::shared_ptr<Channel> channel, Dialect dialect,
                      c10::DeviceType device, std::shared_ptr<void> owner = nullptr);
  ProcessGroupChecked(const ProcessGroupChecked&) = delete;
  ProcessGroupChecked& operator=(const ProcessGroupChecked&) = delete;
  ~ProcessGroupChecked() override;

  const std::shared_ptr<Channel>& channel() const { return channel_; }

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

  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void shutdown() override;
  void abort() override;

 private:
  WorkPtr checkedGatherSingle(const at::Tensor& output, const at::Tensor& input,
                              const c10d::GatherOptions& options, Start start) override;
  void extendTimeout(std::chrono::milliseconds extra) override;

  /// The path of every call. `outputs` are its results, and `sample` is any of its tensors.
  template <typename Describe>
  WorkPtr run(Describe describe, at::TensorList outputs, at::TensorList sample,
              std::chrono::milliseconds timeout, Start start);
  WorkPtr follow(Call call, at::TensorList outputs, std::optional<Time> timeout, Start start);
  WorkPtr pass(Call call, std::optional<Time> timeout, const Start& start);
  Channel::Closed leave(const std::optional<Raised>& raised, Stack at);

  const std::shared_ptr<Channel> channel_;
  const Dialect dialect_;
  const c10::DeviceType device_;
  const Describer describer_;
  const std::shared_ptr<void> owner_;
  std::mutex mutex_;  ///< Guards the next.
  std::map<std::pair<Op, Rank>, std::shared_ptr<Completion>> completions_;
};

}  // namespace checked_nccl
