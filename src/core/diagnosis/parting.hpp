#pragma once

// Where the ranks' sequences of calls parted, which can be long before the fault.

#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// Whether the calls of some rows came through different lines, or are for different values.
bool apart(const std::vector<Row>& rows);

/// Whether correct programs make these calls from different lines, as they do a barrier.
bool mayBeApart(const std::vector<Row>& rows);

/// The calls at which the ranks have been apart, up to the pending one.
struct Parting {
  Seq first = 0;
  Seq telling = 0;  ///< The first at which they should not have been.
};
std::optional<Parting> findParting(const Evidence& evidence);

/// Ranks that made one call through the same lines.
struct Camp {
  Ranks ranks;
  CallPtr call;
};

/// The camps at a call, the largest first.
std::vector<Camp> campsAt(const Evidence& evidence, Seq seq);

/// The line that tells a row's call from the others: the innermost, and the one where they fork.
std::string placeAmong(const Call& call, const std::vector<Camp>& camps);

}  // namespace checked_nccl
