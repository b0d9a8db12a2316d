#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/protocol/summary.hpp"

namespace checked_nccl {

/// Nothing for a dtype whose sums are not checked.
std::optional<Element> elementOf(at::ScalarType type);

/// Some consecutive elements of a contiguous tensor.
struct Span {
  const at::Tensor& tensor;
  std::int64_t begin;
  std::int64_t count;
  std::uint64_t salt;
};

/// CPU memory is read in one fused pass. On any other device, or with `portable`, ATen operations
/// on the current stream give the same sketch, and only that comes to the host.
Sketch sketchValues(const Span& span, bool withWords, bool portable = false);

/// Elements that are longer than `longestWord` bytes count as several words.
Sketch sketchWords(const Span& span, std::size_t longestWord, bool portable = false);

/// Adds the span's NaNs and infinities, as if it followed the `nonFinite.total` elements so far.
void countNonFinite(const Span& span, NonFinite& nonFinite);

}  // namespace checked_nccl
