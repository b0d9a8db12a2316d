#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "core/call/call.hpp"

namespace checked_nccl {

/// Nothing where a call has no timeout of its own.
inline std::optional<Time> ownTimeout(std::chrono::milliseconds timeout) {
  return timeout == c10d::kUnsetTimeout ? std::nullopt : std::optional(clampedTime(timeout));
}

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
  const c10::Dict<std::string, c10::IValue>* config = nullptr;
  GpuChoice gpuChoice = GpuChoice::Unasked;

  bool transfer() const { return isTransfer(op); }

  /// Whether the first two outputs of a list all_gather start at one address.
  bool outputsAlias() const {
    const auto alias = [](const std::vector<at::Tensor>& list) {
      return list.size() > 1 && list[0].numel() != 0 && list[0].has_storage() &&
             list[1].has_storage() && list[0].is_alias_of(list[1]) &&
             list[0].storage_offset() == list[1].storage_offset();
    };
    return op == Op::AllGather && !outputLists.empty() && alias(outputLists.front());
  }

  /// Two entries of its lists of outputs whose memory overlaps.
  std::optional<SlotPair> sharedSlots() const;

  /// Any one of its tensors, or null.
  const at::Tensor* sample() const {
    return !inputs.empty() ? inputs.data() : !outputs.empty() ? outputs.data() : nullptr;
  }
};

}  // namespace checked_nccl
