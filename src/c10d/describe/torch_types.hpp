#pragma once

// What differs between versions of torch goes by the HAS_ macros, which come from its headers.

#include <cstdint>
#include <string_view>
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

/// Which inner backend's rules apply: what it rejects, and how it reads a view.
enum class BackendRules : std::uint8_t {
  Gloo,
  OldNccl,   ///< torch's ProcessGroupNCCL, which "nccl" means up to torch 2.14.
  NewNccl,   ///< `nccl2`, which it means from 2.15.
  LazyNccl,  ///< The new one, with a communicator for each pair's single messages as in the old.
  Other,
};

constexpr bool isNewNccl(BackendRules backendRules) {
  return backendRules == BackendRules::NewNccl || backendRules == BackendRules::LazyNccl;
}

constexpr bool isNccl(BackendRules backendRules) {
  return backendRules == BackendRules::OldNccl || isNewNccl(backendRules);
}

/// From a backend's own name for itself. The name that it is registered under does not tell.
constexpr BackendRules backendRulesOf(std::string_view backendName) {
  return backendName == "gloo"              ? BackendRules::Gloo
         : backendName == "nccl2-lazy"      ? BackendRules::LazyNccl
         : backendName.starts_with("nccl2") ? BackendRules::NewNccl
         : backendName.starts_with("nccl")  ? BackendRules::OldNccl
                                            : BackendRules::Other;
}

}  // namespace checked_nccl
