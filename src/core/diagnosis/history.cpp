// What the calls before a fault say about it.

#include <algorithm>
#include <map>
#include <set>

#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/split_point.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kMostPastCalls = 8;
constexpr std::size_t kMostEarlierDivergences = 2;

/// "ranks 0-1 at train.py:70, rank 2 at train.py:88"
std::string whoWasWhere(const StuckCall& stuck, Seq seq) {
  const std::vector<SameStack> stacks = stacksAt(stuck, seq);
  std::map<std::string, Ranks> places;
  for (const SameStack& sameStack : stacks) {
    append(places[placeAmong(*sameStack.call, stacks)], sameStack.ranks);
  }
  std::vector<std::string> parts;
  for (const auto& [line, ranks] : places) {
    parts.push_back(cat(rankList(ranks), " at ", line));
  }
  return joinSome(parts, 4);
}

void noteSplitPoint(const StuckCall& stuck, const SplitPoint& splitPoint, Finding& finding) {
  const std::vector<Row> before = stuck.rows(splitPoint.first - 1);
  const bool met = splitPoint.first > 1 && !before.empty();
  if (met && !before.front().call->site->stack.empty()) {
    finding.note("last_together"_code, "the ranks were last at the same line at call ",
                 splitPoint.first - 1, ", ", fullPlace(before.front().call->site->stack));
  }
  if (splitPoint.first == stuck.seq()) {
    return;
  }
  finding.note("parted"_code,
               met || splitPoint.first == 1 ? "they parted" : "they were already apart",
               " at call ", splitPoint.first, ": ", whoWasWhere(stuck, splitPoint.first));
  if (splitPoint.telling != splitPoint.first && splitPoint.telling != stuck.seq()) {
    finding.note("still_apart"_code, "they were still apart at call ", splitPoint.telling, ": ",
                 whoWasWhere(stuck, splitPoint.telling));
  }
}

void noteEarlierDivergences(const StuckCall& stuck, const LaneStatus& own, Seq before,
                            Finding& finding) {
  std::vector<Sentence> earlier;
  std::set<std::string> told;
  for (const SiteMismatch& divergence : own.divergences) {
    const Seq seq = divergence.at.seq;
    if (const std::string places = whoWasWhere(stuck, seq);
        seq < before && told.insert(places).second) {
      earlier.push_back(
          {"apart_earlier"_code,
           cat("earlier, they met from different lines at call ", seq, ": ", places)});
    }
  }
  if (earlier.size() > kMostEarlierDivergences) {
    earlier = {earlier.front(), earlier.back()};
  }
  append(finding.notes, earlier);
}

/// A rank that falls one call short in a loop may have dropped any turn of it, not just the last.
void noteLoop(const StuckCall& stuck, const LaneStatus& own, Finding& finding) {
  const Call& call = *stuck.pending.call;
  const bool repeats = std::ranges::any_of(own.calls, [&](const Numbered& past) {
    return past.seq < stuck.seq() && past.call->site->path == call.site->path;
  });
  if (finding.kind == Kind::Skipped && repeats &&
      !anyCall(finding, [](auto& made) { return made.op == Op::Unreduced; }) &&
      !stuck.pending.matched) {
    finding.note(
        "turn_unknown"_code,
        "this line runs in a loop, and it is not known which turn was missed. If it was an earlier "
        "one, the results since then mix different turns; checked_nccl.label(str(step)) stops "
        "that");
  }
}

}  // namespace

void addHistory(const StuckCall& stuck, Finding& finding) {
  const LaneStatus* own = stuck.snapshot.lane(stuck.snapshot.self, stuck.lane.id);
  if (own == nullptr || stuck.pending.call->op == Op::NewGroup) {
    return;
  }
  // Messages have no place in the sequence, so theirs is the history of the group's collectives.
  const bool p2p = stuck.pending.callId.p2p;
  const Seq seq = p2p ? own->submitted : stuck.seq();
  for (Seq past = seq - std::min(seq - 1, kMostPastCalls); past < seq; ++past) {
    auto rows = stuck.rows(past);
    if (!rows.empty()) {
      finding.history.push_back({past, std::move(rows)});
    }
  }
  if (info(finding.kind).notesDivergence && !p2p) {
    const std::optional<SplitPoint> splitPoint = findSplitPoint(stuck);
    if (splitPoint) {
      noteSplitPoint(stuck, *splitPoint, finding);
    }
    noteEarlierDivergences(stuck, *own, splitPoint ? splitPoint->first : seq, finding);
    noteLoop(stuck, *own, finding);
  }
}

}  // namespace checked_nccl
