#pragma once

#include <optional>

#include "core/protocol/sample.hpp"

namespace checked_nccl {

/// Rows of `kPrintColumns` elements in the host's memory.
struct Rows {
  const void* data;
  std::size_t count;
  std::size_t elementBytes;
  std::optional<Element> element;  ///< Without it, only the elements' bits are summed.
};

/// Adds the rows to the sums of each column, in one pass. `wordSums` are integers as wide as the
/// elements, and `valueSums` are as in `TensorPrint::columnSums`.
void addToColumnSums(const Rows& rows, void* wordSums, void* valueSums);

}  // namespace checked_nccl
