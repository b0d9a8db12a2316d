#pragma once

// What a report says of calls that have been found to differ.

#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// Ranks whose calls agree with each other.
struct Classes {
  std::vector<Ranks> ranks;
  std::vector<CallPtr> calls;  ///< The first of each class.
};

/// A headline for classes that came through different lines, or are for different values.
std::string apartSummary(const Classes& classes, const Ranks& suspects);

/// Adds the notes and the general advice for the finding's marked field.
void explainDifference(const Evidence& evidence, const Classes& classes, Finding& finding);

}  // namespace checked_nccl
