#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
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

  bool p2p() const { return isP2p(op); }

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
  std::optional<SlotPair> sharedSlots() const {
    struct Slot {
      std::uintptr_t storage;
      std::int64_t begin;
      std::int64_t end;
      std::size_t place;

      auto operator<=>(const Slot&) const = default;
    };
    const bool listed = op == Op::AllToAll || !outputLists.empty();
    if (!listed) {
      return std::nullopt;
    }
    c10::SmallVector<Slot, 8> slots;
    std::size_t place = 0;
    const auto add = [&](at::TensorList list) {
      for (const at::Tensor& tensor : list) {
        if (tensor.defined() && tensor.has_storage() && !tensor.is_nested() &&
            tensor.numel() != 0) {
          // Views with gaps may interleave, so only their first elements are known to be theirs.
          const std::int64_t count = tensor.is_non_overlapping_and_dense() ? tensor.numel() : 1;
          const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
          slots.push_back({std::bit_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl()),
                           begin, begin + count * tensor.element_size(), place});
        }
        ++place;
      }
    };
    add(outputs);
    std::ranges::for_each(outputLists, add);
    std::sort(slots.begin(), slots.end());
    const auto* found = std::ranges::adjacent_find(slots, [](const Slot& a, const Slot& b) {
      return a.storage == b.storage && b.begin < a.end;
    });
    if (found == slots.end()) {
      return std::nullopt;
    }
    const auto [first, second] = std::minmax(found[0].place, found[1].place);
    return SlotPair{first, second};
  }

  /// Any one of its tensors, or null.
  const at::Tensor* sample() const {
    return !inputs.empty() ? inputs.data() : !outputs.empty() ? outputs.data() : nullptr;
  }
};

}  // namespace checked_nccl
