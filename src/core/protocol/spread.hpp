#pragma once

#include <algorithm>
#include <cstddef>

#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// A rank sends a query or a verdict to at most this many others itself.
inline constexpr std::size_t kSpreadWidth = 32;

/// Sends a Query or Verdict to `ranks` down a tree: to the first of each of `width` runs, which
/// passes it on to the rest of its run. Returns those first ranks.
template <typename Spreadable>
Ranks spread(Environment& environment, Spreadable message, const Ranks& ranks,
             std::size_t width = kSpreadWidth) {
  Ranks heads;
  const auto run = static_cast<std::ptrdiff_t>((ranks.size() + width - 1) / width);
  for (auto head = ranks.begin(); head != ranks.end();) {
    const auto end = head + std::min(run, ranks.end() - head);
    message.onward.assign(head + 1, end);
    environment.send(*head, message);
    heads.push_back(*head);
    head = end;
  }
  return heads;
}

}  // namespace checked_nccl
