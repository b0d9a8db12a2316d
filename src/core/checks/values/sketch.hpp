#pragma once

// Small linear summaries of large arrays. An array is read as rows of kColumns elements, and each
// column is added up under pseudo-random weights that depend on the row.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/protocol/sample.hpp"
#include "core/protocol/summary.hpp"

namespace checked_nccl {

/// The elements that lie in `bytes`.
std::vector<double> valuesIn(std::string_view bytes, Element element);

/// Bit `j` says whether column `j` of this row is negated.
std::uint64_t rowSigns(std::uint64_t salt, std::uint64_t row);
std::uint32_t rowWeight(std::uint64_t salt, std::uint64_t row);

/// Rows of `kSummaryColumns` elements in the host's memory.
struct Rows {
  const void* data;
  std::size_t count;
  std::size_t elementBytes;
  std::optional<Element> element;  ///< Without it, only the elements' bits are summed.
};

/// Adds the rows to the sums of each column, in one pass. `wordSums` are integers as wide as the
/// elements, and `valueSums` are as in `TensorSummary::columnSums`.
void addToColumnSums(const Rows& rows, void* wordSums, void* valueSums);

}  // namespace checked_nccl
