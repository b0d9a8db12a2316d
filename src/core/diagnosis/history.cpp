// What the calls before a fault say about it.

#include <algorithm>
#include <map>
#include <set>

#include "core/base/text.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kMostPastCalls = 8;
constexpr std::size_t kMostEarlierDivergences = 2;

/// The line that tells `site` from `others`: the innermost one, and the caller where they fork.
std::string placeAmong(const Site& site, const std::vector<Row>& others) {
  std::string text = place(site.stack);
  for (const Row& other : others) {
    const Site& rival = *other.call->site;
    const auto fork =
        static_cast<std::size_t>(std::ranges::mismatch(site.key, rival.key).in1 - site.key.begin());
    if (!sameSite(site.key, rival.key) && place(rival.stack) == text) {
      return cat(text, " (from ", place(site.stack[fork]), ")");
    }
  }
  return text;
}

/// "ranks 0-1 at train.py:70, rank 2 at train.py:88"
std::string whoWasWhere(const std::vector<Row>& rows) {
  std::map<std::string, Ranks> places;
  for (const Row& row : rows) {
    Ranks& ranks = places[placeAmong(*row.call->site, rows)];
    append(ranks, row.ranks);
  }
  std::vector<std::string> parts;
  for (const auto& [line, ranks] : places) {
    parts.push_back(cat(rankList(ranks), " at ", line));
  }
  return joinSome(parts, 4);
}

bool apart(const std::vector<Row>& rows) {
  return std::ranges::any_of(rows, [&](const Row& row) {
    return !sameSite(row.call->site->key, rows.front().call->site->key);
  });
}

/// If the suspects are one call ahead of the others or behind them, says which call did that.
void explainShift(const Evidence& evidence, Seq diverged, Finding& finding) {
  const Ranks others = without(evidence.lane.members, finding.suspects);
  if (finding.suspects.empty() || others.empty()) {
    return;
  }
  const auto call = [&](const Ranks& ranks, Seq seq) {
    return evidence.snapshot.call(ranks.front(), evidence.lane.id, seq);
  };
  const auto leads = [&](const Ranks& ahead, const Ranks& behind) {
    const CallPtr early = call(ahead, evidence.seq() - 1);
    const CallPtr late = call(behind, evidence.seq());
    return early && late && early->site->hash == late->site->hash;
  };
  const bool skipped = leads(finding.suspects, others);
  const CallPtr odd = call(skipped ? others : finding.suspects, diverged);
  if (odd && skipped != leads(others, finding.suspects)) {
    const auto rows = evidence.rows(diverged);
    finding.helps.insert(finding.helps.begin(),
                         cat(rankList(finding.suspects), agree(finding.suspects, " seems", " seem"),
                             skipped ? " to have skipped " : " to have made an extra call at ",
                             placeAmong(*odd->site, rows), "."));
  }
}

void noteDivergences(const Evidence& evidence, const LaneStatus& own, Finding& finding) {
  const auto noteMeeting = [&](const Numbered& met) {
    if (met.call && met.seq != 0) {
      finding.notes.push_back(cat("the ranks were last at the same line at call ", met.seq, ", ",
                                  place(met.call->site->stack)));
    }
  };
  const Seq seq = evidence.seq();
  std::optional<Seq> diverged;
  std::vector<std::string> earlier;
  std::set<std::string> told;
  for (const SiteDivergence& divergence : own.divergences) {
    if (divergence.at.seq >= seq) {
      break;
    }
    const std::string places = whoWasWhere(evidence.rows(divergence.at.seq));
    if (divergence.end == 0 || divergence.end >= seq) {
      noteMeeting(divergence.lastMet);
      finding.notes.push_back(cat(diverged ? "they were still apart" : "they parted", " at call ",
                                  divergence.at.seq, ": ", places));
      diverged = divergence.at.seq;
    } else if (told.insert(places).second) {
      earlier.push_back(
          cat("earlier, they met from different lines at call ", divergence.at.seq, ": ", places));
    }
  }
  if (diverged) {
    explainShift(evidence, *diverged, finding);
  } else if (apart(evidence.rows(seq))) {
    noteMeeting({seq - 1, own.call(seq - 1)});
  }
  if (earlier.size() > kMostEarlierDivergences) {
    earlier = {earlier.front(), earlier.back()};
  }
  append(finding.notes, earlier);
}

/// A rank that falls one call short in a loop may have dropped any turn of it, not just the last.
void noteLoop(const Evidence& evidence, const LaneStatus& own, Finding& finding) {
  const bool repeats = std::ranges::any_of(own.calls, [&](const Numbered& past) {
    return past.seq < evidence.seq() && past.call->site->hash == evidence.pending.call->site->hash;
  });
  if (finding.kind == Kind::Skipped && repeats && evidence.pending.call->op != Op::Unreduced) {
    finding.notes.emplace_back(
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
    noteDivergences(evidence, *own, finding);
    noteLoop(evidence, *own, finding);
  }
}

}  // namespace checked_nccl
