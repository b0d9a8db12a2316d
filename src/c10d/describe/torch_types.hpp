#pragma once

// What differs between versions of torch goes by the HAS_ macros, which come from its headers.

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch_features.hpp>

namespace checked_nccl {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

/// The factor of a PREMUL_SUM, unless it is a tensor, whose value would have to come from the GPU.
inline std::optional<double> scalarPremultiplier(const c10d::ReduceOp& op) {
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  const bool known =
      op.op_ == c10d::ReduceOp::PREMUL_SUM && factor != nullptr && !factor->tensor_factor.defined();
  return known ? std::optional(factor->double_factor) : std::nullopt;
}

}  // namespace checked_nccl
