#pragma once

#include <optional>

#include "core/base/ranks.hpp"

namespace checked_nccl {

inline constexpr std::size_t kFanOut = 8;

/// A rank's neighbours in the tree that a list of ranks forms. The first of them is its root.
struct TreePlace {
  TreePlace(const Ranks& ranks, Rank self) {
    const auto place = static_cast<std::size_t>(std::ranges::find(ranks, self) - ranks.begin());
    if (place != 0) {
      parent = ranks[(place - 1) / kFanOut];
    }
    for (std::size_t i = place * kFanOut + 1; i <= (place + 1) * kFanOut && i < ranks.size(); ++i) {
      children.push_back(ranks[i]);
    }
  }

  std::optional<Rank> parent;
  Ranks children;
};

}  // namespace checked_nccl
