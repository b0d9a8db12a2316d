#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "core/call.hpp"

namespace checked_nccl {

/// The arguments of any call, borrowed from its caller.
struct Operands {
  Op op = Op::Barrier;
  at::TensorList inputs;
  at::TensorList outputs;  ///< The same as `inputs` for a call that works in place.
  c10::ArrayRef<std::vector<at::Tensor>> inputLists;
  c10::ArrayRef<std::vector<at::Tensor>> outputLists;
  at::IntArrayRef inputSplits;
  at::IntArrayRef outputSplits;
  const c10d::ReduceOp* reduction = nullptr;
  std::optional<std::int64_t> peer;  ///< The root or the other end, by its place in the group.
  std::int64_t rootTensor = 0;
  int tag = 0;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  bool async = true;

  bool transfer() const { return isTransfer(op); }

  /// Any one of its tensors, or null.
  const at::Tensor* sample() const {
    return !inputs.empty() ? inputs.data() : !outputs.empty() ? outputs.data() : nullptr;
  }
};

}  // namespace checked_nccl
