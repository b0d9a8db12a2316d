#pragma once

#include <stdexcept>
#include <string>

#include "c10d/dialect.hpp"
#include "c10d/forwarding_backend.hpp"
#include "c10d/operands.hpp"

namespace checked_nccl {

/// Arguments that the inner backend would reject on this rank alone.
class Malformed : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// Turns the arguments of a collective into a Call, for any backend but NCCL. It throws Malformed
/// where the inner backend would refuse them, so that a rejected call takes no sequence number.
class Describer {
 public:
  Describer(Dialect dialect, Ranks members, std::size_t index)
      : dialect_(dialect), members_(std::move(members)), index_(index) {}

  Call describe(const Operands& operands) const;

 private:
  using List = at::TensorList;
  using Lists = c10::ArrayRef<Tensors>;

  Call allReduce(List tensors, const c10d::ReduceOp& op) const;
  Call allReduceCoalesced(List tensors) const;
  Call rooted(const Operands& operands) const;
  Call allGather(Lists outputs, List inputs) const;
  Call allGatherCoalesced(Lists outputs, List inputs) const;
  Call allGatherIntoTensor(Op op, List outputs, List inputs) const;
  Call gather(Lists outputs, List inputs, std::int64_t root) const;
  Call gatherIntoTensor(const at::Tensor& output, const at::Tensor& input, std::int64_t root) const;
  Call scatter(List outputs, Lists inputs, std::int64_t root) const;
  Call reduceScatter(List outputs, Lists inputs) const;
  Call reduceScatterTensor(Op op, List outputs, List inputs) const;
  Call allToAll(List outputs, List inputs) const;
  Call allToAllSingle(const Operands& operands) const;
  Call transfer(const Operands& operands) const;

  bool gloo() const { return dialect_ == Dialect::Gloo; }
  Rank rootOf(const Call& call, std::int64_t root) const;
  void requirePerMember(const Call& call, std::size_t count, const char* list) const;

  /// For a tensor whose memory the backend reads or writes directly.
  TensorSpec inPlace(Call& call, const at::Tensor& tensor) const;

  /// For a tensor that Gloo copies element by element, and that other backends use in place.
  TensorSpec copiedByGloo(Call& call, const at::Tensor& tensor) const;

  Call inPlaceCall(Op op, List tensors) const;
  void requireRootList(Call& call, Lists lists, const at::Tensor& own) const;
  TensorSpecs parts(Call& call, const at::Tensor& tensor, at::IntArrayRef splits) const;

  Dialect dialect_;
  Ranks members_;
  std::size_t index_;
};

}  // namespace checked_nccl
