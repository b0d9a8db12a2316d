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
struct Parting {
  Seq first = 0;
  Seq telling = 0;  ///< The first at which they should not have been.
};

inline std::optional<Parting> findParting(const Evidence& evidence) {
  const LaneStatus* own = evidence.snapshot.lane(evidence.snapshot.self, evidence.lane.id);
  const Seq seq = evidence.seq();
  if (own == nullptr || evidence.pending.callId.transfer || seq == 0) {
    return std::nullopt;
  }
  // The log knows of the user's lines however long ago. Only the history shows those of libraries.
  Seq first = seq;
  std::vector<Seq> known;
  for (const SiteDivergence& divergence : own->divergences) {
    if (divergence.at.seq < seq && (divergence.end == 0 || divergence.end >= seq)) {
      first = std::min(first, divergence.at.seq);
      known.push_back(divergence.at.seq);
    }
  }
  while (first > 1 && apart(evidence.rows(first - 1))) {
    known.push_back(--first);
  }
  if (apart(evidence.rows(seq))) {
    known.push_back(seq);
  }
  if (known.empty()) {
    return std::nullopt;
  }
  std::ranges::sort(known);
  const auto telling =
      std::ranges::find_if(known, [&](Seq at) { return !mayBeApart(evidence.rows(at)); });
  return Parting{first, telling != known.end() ? *telling : first};
}

/// Ranks that made one call through the same lines.
struct Camp {
  Ranks ranks;
  CallPtr call;
};

/// The camps at a call, the largest first.
inline std::vector<Camp> campsAt(const Evidence& evidence, Seq seq) {
  std::vector<Camp> camps;
  for (const Row& row : evidence.rows(seq)) {
    const auto camp = std::ranges::find_if(camps, [&](const Camp& old) {
      return old.call->op == row.call->op && together(*old.call, *row.call);
    });
    append((camp != camps.end() ? *camp : camps.emplace_back(Camp{{}, row.call})).ranks, row.ranks);
  }
  std::ranges::stable_sort(camps, std::greater{}, [](auto& camp) { return camp.ranks.size(); });
  return camps;
}

/// The line that tells a row's call from the others: the innermost, and the one where they fork.
inline std::string placeAmong(const Call& call, const std::vector<Camp>& camps) {
  const Site& site = *call.site;
  std::string text = place(site.stack);
  for (const Camp& camp : camps) {
    const Site& rival = *camp.call->site;
    if (place(rival.stack) != text) {
      continue;
    }
    if (const auto kind = differingName(call.purpose.value, camp.call->purpose.value)) {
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
