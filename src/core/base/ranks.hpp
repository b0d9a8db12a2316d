#pragma once

#include <algorithm>
#include <iterator>
#include <unordered_set>

#include "core/base/types.hpp"

namespace checked_nccl {

inline bool contains(const Ranks& ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

inline Ranks sorted(Ranks ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

inline Ranks without(const Ranks& ranks, const Ranks& removed) {
  const std::unordered_set<Rank> gone(removed.begin(), removed.end());
  Ranks rest;
  std::ranges::copy_if(ranks, std::back_inserter(rest), [&](Rank r) { return !gone.contains(r); });
  return rest;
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

}  // namespace checked_nccl
