#pragma once

#include <algorithm>
#include <optional>
#include <unordered_set>

#include "core/base/types.hpp"

namespace checked_nccl {

inline bool contains(const Ranks& ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

template <typename T>
void append(std::vector<T>& items, const std::vector<T>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

template <typename Test>
Ranks where(Ranks ranks, Test test) {
  std::erase_if(ranks, [&](Rank rank) { return !test(rank); });
  return ranks;
}

inline Ranks sorted(Ranks ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

inline Ranks without(const Ranks& ranks, const Ranks& removed) {
  const std::unordered_set<Rank> gone(removed.begin(), removed.end());
  return where(ranks, [&](Rank rank) { return !gone.contains(rank); });
}

/// The ranks outside the largest class; none where two classes tie for that.
inline Ranks minority(const std::vector<Ranks>& classes) {
  const auto largest = std::ranges::max_element(classes, {}, &Ranks::size);
  Ranks rest;
  for (auto other = classes.begin(); other != classes.end(); ++other) {
    if (other == largest) {
      continue;
    }
    if (other->size() == largest->size()) {
      return {};
    }
    rest.insert(rest.end(), other->begin(), other->end());
  }
  return sorted(std::move(rest));
}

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
