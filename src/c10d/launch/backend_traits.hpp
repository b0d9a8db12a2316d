#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "c10d/cuda/gpu.hpp"
#include "c10d/describe/torch_types.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {

using OptionsPtr = c10::intrusive_ptr<c10d::Backend::Options>;

/// Whether Gloo groups are made without waiting for the other members.
inline bool glooConnectsLazily() { return c10d::getCvarBool({"TORCH_GLOO_LAZY_INIT"}, false); }

/// What has to be known of an inner backend to check it.
struct BackendTraits {
  BackendRules backendRules = BackendRules::Other;
  c10::DeviceType device = c10::kCPU;  ///< The type that it serves; Gloo serves all at once.
  std::shared_ptr<void> owner;         ///< Kept as long as the backend: Python's needs its object.
  std::shared_ptr<Store> store;        ///< For NCCL: where the group's members claim their GPUs.
  Gpu* gpu = &Gpu::cuda();
  bool barrierWaitsForGpu = false;  ///< It serves the CPU in a group that stands in for NCCL.
  /// Makes options for the child of a split, in place of those that torch passes. May be empty.
  std::function<OptionsPtr()> childOptions;
};

}  // namespace checked_nccl
