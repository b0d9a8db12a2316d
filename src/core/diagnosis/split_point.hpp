#pragma once

// Where the ranks' sequences of calls parted, which can be long before the fault.

#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// Whether the calls of some rows came through different lines, or are for different values.
inline bool apart(const std::vector<Row>& rows) {
  // A short stack fits any longer one, so all are compared with the longest.
  const auto deepest =
      std::ranges::max_element(rows, {}, [](auto& row) { return row.call->site->depth; });
  return std::ranges::any_of(rows,
                             [&](const Row& row) { return !together(*row.call, *deepest->call); });
}

/// Whether correct programs make these calls from different lines, as they do a barrier.
inline bool mayBeApart(const std::vector<Row>& rows) {
  return std::ranges::all_of(rows, [&](const Row& row) {
    const Call& call = *row.call;
    const Call& first = *rows.front().call;
    return info(call.op).anySite && call.op == first.op && call.peer == first.peer &&
           call.site->origin.via == first.site->origin.via &&
           call.site->origin.feature == first.site->origin.feature &&
           (call.op == Op::Barrier || call.purpose.text == first.purpose.text) &&
           (samePath(*call.site, *first.site) || !sameSite(*call.site, *first.site));
  });
}

/// The calls at which the ranks have been apart, up to the pending one.
struct SplitPoint {
  Seq first = 0;
  Seq telling = 0;  ///< The first at which they should not have been.
};

inline std::optional<SplitPoint> findSplitPoint(const StuckCall& stuck) {
  const LaneStatus* own = stuck.snapshot.lane(stuck.snapshot.self, stuck.lane.id);
  const Seq seq = stuck.seq();
  if (own == nullptr || stuck.pending.callId.p2p || seq == 0) {
    return std::nullopt;
  }
  // The log knows of the user's lines however long ago. Only the history shows those of libraries.
  Seq first = seq;
  std::vector<Seq> known;
  for (const SiteMismatch& divergence : own->divergences) {
    if (divergence.at.seq < seq && (divergence.end == 0 || divergence.end >= seq)) {
      first = std::min(first, divergence.at.seq);
      known.push_back(divergence.at.seq);
    }
  }
  while (first > 1 && apart(stuck.rows(first - 1))) {
    known.push_back(--first);
  }
  if (apart(stuck.rows(seq))) {
    known.push_back(seq);
  }
  if (known.empty()) {
    return std::nullopt;
  }
  std::ranges::sort(known);
  const auto telling =
      std::ranges::find_if(known, [&](Seq at) { return !mayBeApart(stuck.rows(at)); });
  return SplitPoint{first, telling != known.end() ? *telling : first};
}

/// Ranks that made one call through the same lines.
struct SameStack {
  Ranks ranks;
  CallPtr call;
};

/// The ranks by their stack at a call, the most first.
inline std::vector<SameStack> stacksAt(const StuckCall& stuck, Seq seq) {
  std::vector<SameStack> stacks;
  for (const Row& row : stuck.rows(seq)) {
    const auto sameStack = std::ranges::find_if(stacks, [&](const SameStack& old) {
      return old.call->op == row.call->op && together(*old.call, *row.call);
    });
    append((sameStack != stacks.end() ? *sameStack : stacks.emplace_back(SameStack{{}, row.call}))
               .ranks,
           row.ranks);
  }
  std::ranges::stable_sort(stacks, std::greater{},
                           [](auto& sameStack) { return sameStack.ranks.size(); });
  return stacks;
}

/// The line that tells a row's call from the others: the innermost, and the one where they fork.
inline std::string placeAmong(const Call& call, const std::vector<SameStack>& stacks) {
  const Site& site = *call.site;
  std::string text = place(site.stack);
  for (const SameStack& sameStack : stacks) {
    const Site& rival = *sameStack.call->site;
    if (place(rival.stack) != text) {
      continue;
    }
    if (const auto kind = differingName(call.purpose.value, sameStack.call->purpose.value)) {
      return cat(text, " (for \"", call.purpose.value.kinds()[*kind], "\")");
    }
    if (const auto fork = forkFrom(site, rival);
        fork && !samePath(site, rival) && place(site.stack[*fork]) != text) {
      return cat(text, site.stack[*fork].library ? " (through " : " (from ",
                 place(site.stack[*fork]), ")");
    }
  }
  return text;
}

}  // namespace checked_nccl
