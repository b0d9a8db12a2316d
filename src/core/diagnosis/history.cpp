// What the calls before a fault say about it.

#include <algorithm>
#include <map>
#include <set>

#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/parting.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kMostPastCalls = 8;
constexpr std::size_t kMostEarlierDivergences = 2;

/// "ranks 0-1 at train.py:70, rank 2 at train.py:88"
std::string whoWasWhere(const Evidence& evidence, Seq seq) {
  const std::vector<Camp> camps = campsAt(evidence, seq);
  std::map<std::string, Ranks> places;
  for (const Camp& camp : camps) {
    append(places[placeAmong(*camp.call, camps)], camp.ranks);
  }
  std::vector<std::string> parts;
  for (const auto& [line, ranks] : places) {
    parts.push_back(cat(rankList(ranks), " at ", line));
  }
  return joinSome(parts, 4);
}

void noteParting(const Evidence& evidence, const Parting& parting, Finding& finding) {
  const std::vector<Row> before = evidence.rows(parting.first - 1);
  const bool met = parting.first > 1 && !before.empty();
  if (met && !before.front().call->site->stack.empty()) {
    finding.note("last_together"_code, "the ranks were last at the same line at call ",
                 parting.first - 1, ", ", fullPlace(before.front().call->site->stack));
  }
  if (parting.first == evidence.seq()) {
    return;
  }
  finding.note("parted"_code, met || parting.first == 1 ? "they parted" : "they were already apart",
               " at call ", parting.first, ": ", whoWasWhere(evidence, parting.first));
  if (parting.telling != parting.first && parting.telling != evidence.seq()) {
    finding.note("still_apart"_code, "they were still apart at call ", parting.telling, ": ",
                 whoWasWhere(evidence, parting.telling));
  }
}

void noteEarlierDivergences(const Evidence& evidence, const LaneStatus& own, Seq before,
                            Finding& finding) {
  std::vector<Remark> earlier;
  std::set<std::string> told;
  for (const SiteDivergence& divergence : own.divergences) {
    const Seq seq = divergence.at.seq;
    if (const std::string places = whoWasWhere(evidence, seq);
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
void noteLoop(const Evidence& evidence, const LaneStatus& own, Finding& finding) {
  const Call& call = *evidence.pending.call;
  const bool repeats = std::ranges::any_of(own.calls, [&](const Numbered& past) {
    return past.seq < evidence.seq() && past.call->site->path == call.site->path;
  });
  if (finding.kind == Kind::Skipped && repeats &&
      !anyCall(finding, [](auto& made) { return made.op == Op::Unreduced; }) &&
      !evidence.pending.matched) {
    finding.note(
        "turn_unknown"_code,
        "this line runs in a loop, and it is not known which turn was missed. If it was an earlier "
        "one, the results since then mix different turns; checked_nccl.label(str(step)) stops "
        "that");
  }
}

}  // namespace

void addHistory(const Evidence& evidence, Finding& finding) {
  const LaneStatus* own = evidence.snapshot.lane(evidence.snapshot.self, evidence.lane.id);
  if (own == nullptr || evidence.pending.call->op == Op::NewGroup) {
    return;
  }
  // Messages have no place in the sequence, so theirs is the history of the group's collectives.
  const bool transfer = evidence.pending.callId.transfer;
  const Seq seq = transfer ? own->posted : evidence.seq();
  for (Seq past = seq - std::min(seq - 1, kMostPastCalls); past < seq; ++past) {
    auto rows = evidence.rows(past);
    if (!rows.empty()) {
      finding.history.push_back({past, std::move(rows)});
    }
  }
  if (info(finding.kind).notesDivergence && !transfer) {
    const std::optional<Parting> parting = findParting(evidence);
    if (parting) {
      noteParting(evidence, *parting, finding);
    }
    noteEarlierDivergences(evidence, *own, parting ? parting->first : seq, finding);
    noteLoop(evidence, *own, finding);
  }
}

}  // namespace checked_nccl
