#pragma once

#include <stdexcept>
#include <string>

#include "c10d/compat.hpp"
#include "core/call.hpp"

namespace checked_nccl {

/// Which inner backend's rules apply: what it rejects, and how it reads a view.
enum class Dialect : std::uint8_t { Gloo, Nccl, Other };

/// Arguments that the inner backend would reject on this rank alone.
class Malformed : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// Turns the arguments of a collective into a Call. Each method throws Malformed as the inner
/// backend would, so that a rejected call takes no sequence number.
class Describer {
 public:
  Describer(Dialect dialect, Ranks members, std::size_t index)
      : dialect_(dialect), members_(std::move(members)), index_(index) {}

  Call allReduce(const Tensors& tensors, const c10d::ReduceOp& op) const;
  Call allReduceCoalesced(const Tensors& tensors, const c10d::ReduceOp& op) const;
  Call broadcast(const Tensors& tensors, const c10d::BroadcastOptions& options) const;
  Call reduce(const Tensors& tensors, const c10d::ReduceOptions& options) const;
  Call allGather(const TensorLists& outputs, const Tensors& inputs) const;
  Call allGatherCoalesced(const TensorLists& outputs, const Tensors& inputs) const;
  Call allGatherIntoTensor(Op op, at::TensorList outputs, at::TensorList inputs) const;
  Call gather(const TensorLists& outputs, const Tensors& inputs, std::int64_t root) const;
  Call gatherIntoTensor(const at::Tensor& output, const at::Tensor& input, std::int64_t root) const;
  Call scatter(const Tensors& outputs, const TensorLists& inputs, std::int64_t root) const;
  Call reduceScatter(const Tensors& outputs, const TensorLists& inputs,
                     const c10d::ReduceOp& op) const;
  Call reduceScatterTensor(Op op, at::TensorList outputs, at::TensorList inputs,
                           const c10d::ReduceOp& reduction) const;
  Call allToAll(const Tensors& outputs, const Tensors& inputs) const;
  Call allToAllSingle(const at::Tensor& output, const at::Tensor& input,
                      const std::vector<std::int64_t>& outputSplits,
                      const std::vector<std::int64_t>& inputSplits) const;
  /// `peer` is absent for a recv from any source.
  Call transfer(Op op, const Tensors& tensors, std::optional<int> peer, int tag) const;

 private:
  bool gloo() const { return dialect_ == Dialect::Gloo; }
  Rank rootOf(const Call& call, std::int64_t root) const;
  void requirePerMember(const Call& call, std::size_t count, const char* list) const;

  /// For a tensor whose memory the backend reads or writes directly.
  TensorSpec inPlace(Call& call, const at::Tensor& tensor) const;

  /// For a tensor that Gloo copies element by element, and that other backends use in place.
  TensorSpec copiedByGloo(Call& call, const at::Tensor& tensor) const;

  Call inPlaceCall(Op op, const Tensors& tensors) const;
  void requireRootList(Call& call, const TensorLists& lists, const at::Tensor& own) const;
  TensorSpecs parts(Call& call, const at::Tensor& tensor,
                    const std::vector<std::int64_t>& splits) const;

  Dialect dialect_;
  Ranks members_;
  std::size_t index_;
};

/// "float32[3, 4]"
std::string spell(const at::Tensor& tensor);

}  // namespace checked_nccl
