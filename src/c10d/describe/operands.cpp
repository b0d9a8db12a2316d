#include "c10d/describe/operands.hpp"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>

namespace checked_nccl {

std::optional<SlotPair> Operands::sharedSlots() const {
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
      if (tensor.defined() && tensor.has_storage() && !tensor.is_nested() && tensor.numel() != 0) {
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

}  // namespace checked_nccl
