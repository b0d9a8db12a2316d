// The commonest cause of a fault: some ranks took a branch with an extra call, or without one.

#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/causes/course.hpp"
#include "core/diagnosis/parting.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kLongestShift = 8;

/// The camps where the ranks parted. None unless that can explain the finding.
std::vector<Camp> partedCamps(const Evidence& evidence, const Finding& finding) {
  if (!info(finding.kind).outOfStep || evidence.pending.callId.transfer ||
      evidence.pending.matched || anyCall(finding, [](auto& call) {
        return call.op == Op::Unreduced || call.op == Op::NewGroup;
      })) {
    return {};
  }
  const std::optional<Parting> parting = findParting(evidence);
  if (parting && !mayBeApart(evidence.rows(parting->telling))) {
    return campsAt(evidence, parting->telling);
  }
  return finding.kind == Kind::Skipped || finding.marked == Field::Op
             ? campsAt(evidence, evidence.seq())
             : std::vector<Camp>{};
}

/// The call as the user knows it: `all_reduce`, `gather_object` or `reduction of "loss"`.
std::string nameOf(const Call& call) {
  if (const std::string& value = call.purpose.value.best(); !value.empty()) {
    return cat("reduction of \"", value, "\"");
  }
  const std::string& via = call.site->origin.via;
  return via.find("_object") != std::string::npos ? via : std::string(info(call.op).name);
}

/// The sequences of two ranks' calls.
class Sequences {
 public:
  explicit Sequences(const Evidence& evidence) : evidence_(evidence), now_(evidence.seq()) {}

  CallPtr at(Rank rank, Seq seq) const {
    return evidence_.snapshot.call(rank, evidence_.lane.id, seq);
  }

  /// By how many calls `late` has been trailing `early` since call `from`; 0 if it has not.
  Seq lag(Rank late, Rank early, Seq from) const {
    for (Seq shift = 1; shift <= std::min(now_ - from, kLongestShift); ++shift) {
      bool fits = repeats(at(late, now_), at(early, now_ - shift));
      for (Seq seq = now_ - 1;
           fits && seq >= from + shift && at(early, seq - shift) && at(late, seq); --seq) {
        fits = repeats(at(late, seq), at(early, seq - shift));
      }
      if (fits) {
        return shift;
      }
    }
    return 0;
  }

  /// Whether `early` has jumped ahead in what the ranks did the last time round, and `late` has
  /// not.
  bool jumpsAhead(Rank early, Rank late) const {
    const CallPtr last = at(early, now_ - 1);
    bool jumps = false;
    for (Seq before = now_ - 1; last && before > 1 && at(early, before - 1); --before) {
      const CallPtr then = at(early, before - 1);
      if (!repeats(then, last) || difference(*then, *last) != Field::None) {
        continue;
      }
      if (!repeats(at(early, before), at(late, now_))) {
        return false;
      }
      for (Seq seq = before + 1; seq < now_; ++seq) {
        jumps = jumps || repeats(at(early, seq), at(early, now_));
      }
    }
    return jumps;
  }

  /// Whether the rank has made this call before number `end`, as far as is kept.
  bool hasMade(Rank rank, const CallPtr& call, Seq end) const {
    for (Seq seq = end - 1; seq > 0 && at(rank, seq); --seq) {
      if (repeats(at(rank, seq), call)) {
        return true;
      }
    }
    return false;
  }

 private:
  static bool repeats(const CallPtr& a, const CallPtr& b) {
    return a && b && a->op == b->op && a->site->path == b->site->path && a->site->path != 0 &&
           !differingName(a->purpose.value, b->purpose.value);
  }

  const Evidence& evidence_;
  const Seq now_;
};

/// Whether all ranks have made the camp's call before, so that it is part of their routine.
bool isRoutine(const Evidence& evidence, const Camp& camp) {
  const std::optional<Parting> parting = findParting(evidence);
  return !evidence.pending.callId.transfer &&
         Sequences(evidence).hasMade(camp.ranks.front(), camp.call,
                                     parting ? parting->first : evidence.seq());
}

/// The branch that a camp is in and its rival is not. With no rival, the others have left, and only
/// a new call under a condition on the rank says anything.
Turn branchOf(const Evidence& evidence, const Camp& camp, const std::vector<Camp>& camps) {
  const Site& own = *camp.call->site;
  const Site& rival =
      camps.size() == 1 ? *unknownSite() : *camps[&camp == camps.data() ? 1 : 0].call->site;
  const Turn branch = courseOf(own, rival).branch;
  const bool isArm = branch && branch.clause->type == Clause::Type::Branch;
  if (camps.size() == 1) {
    return isArm && branch.asksForRank() && !isRoutine(evidence, camp) ? branch : Turn{};
  }
  // If the rival has left this camp's loop, it may well have taken the same branches in there.
  return branch.asksForRank() || (isArm && !courseOf(rival, own).leftLoop) ? branch : Turn{};
}

}  // namespace

void noteBranches(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  for (std::size_t i = 0; i < std::min<std::size_t>(camps.size(), 3); ++i) {
    if (const Turn branch = branchOf(evidence, camps[i], camps)) {
      finding.note("in_branch"_code, "the ", nameOf(*camps[i].call), " on ",
                   rankList(camps[i].ranks),
                   branch.clause->type == Clause::Type::Guard ? " comes after the early exit "
                                                              : " is under ",
                   branch.spelt());
    }
  }
}

bool blameFeature(const Evidence& evidence, Finding& finding) {
  std::vector<Camp> camps = partedCamps(evidence, finding);
  for (const Row& row : finding.kind == Kind::Deadlock ? finding.rows : std::vector<Row>{}) {
    camps.push_back({row.ranks, row.call});
  }
  const auto featureOf = [](const Camp& camp) { return camp.call->site->origin.feature; };
  const auto inBranch = [&](const Camp& camp) {
    return static_cast<bool>(branchOf(evidence, camp, camps));
  };
  for (auto camp = camps.rbegin(); camp != camps.rend(); ++camp) {
    const Feature feature = featureOf(*camp);
    if (feature == Feature::None || isTransfer(camp->call->op) ||
        std::ranges::count(camps, feature, featureOf) != 1) {
      continue;
    }
    // Otherwise these ranks may be doing just what all should, and the others not.
    const bool few = finding.suspects.empty() || contains(finding.suspects, camp->ranks.front()) ||
                     camps.size() == 1;
    if (inBranch(*camp) ||
        (few && (feature == Feature::Compile ||
                 (std::ranges::none_of(camps, inBranch) && !isRoutine(evidence, *camp))))) {
      finding.help("feature_needs_all"_code, rankList(camp->ranks), " entered ", info(feature).name,
                   " at ", place(camp->call->site->stack),
                   ", which communicates, but not all others did. ", info(feature).advice);
      return true;
    }
  }
  return false;
}

bool blameOddCall(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  const std::optional<Parting> parting = findParting(evidence);
  if (camps.size() != 2 || !parting) {
    return false;
  }
  const Sequences calls(evidence);
  const std::array ranks = {camps[0].ranks.front(), camps[1].ranks.front()};
  std::optional<std::size_t> late;
  for (const Seq from : {parting->first, parting->telling}) {
    // In a loop, trailing by a little is also leading by the rest of a turn.
    const Seq first = calls.lag(ranks[0], ranks[1], from);
    const Seq second = calls.lag(ranks[1], ranks[0], from);
    if (!late && first != second) {
      late = second == 0 || (first != 0 && first < second) ? 0 : 1;
    }
  }
  if (const bool second = calls.jumpsAhead(ranks[0], ranks[1]);
      parting->first == evidence.seq() && second != calls.jumpsAhead(ranks[1], ranks[0])) {
    late = second ? 1 : 0;
  }
  if (!late) {
    return false;
  }
  const Camp& makers = camps[*late];
  const Camp& others = camps[1 - *late];
  const bool skipped = makers.ranks.size() != others.ranks.size()
                           ? makers.ranks.size() > others.ranks.size()
                           : calls.hasMade(others.ranks.front(), makers.call, parting->first);
  const Ranks& odd = skipped ? others.ranks : makers.ranks;
  finding.help(skipped ? "skipped_call"_code : "extra_call"_code, rankList(odd),
               agree(odd, " seems", " seem"),
               skipped ? " to have skipped the " : " to have made an extra ", nameOf(*makers.call),
               " at ", placeAmong(*makers.call, camps), ". Every rank must make it, or none.");
  return true;
}

bool blameBranch(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  std::vector<const Camp*> inBranches;
  for (const Camp& camp : camps) {
    if (const Turn branch = branchOf(evidence, camp, camps); branch.asksForRank()) {
      inBranches.insert(inBranches.begin(), &camp);
    } else if (branch) {
      inBranches.push_back(&camp);
    }
  }
  // Where the values have names, the advice about those is better.
  if (inBranches.empty() ||
      (finding.kind == Kind::Callsite &&
       differingName(camps.front().call->purpose.value, camps.back().call->purpose.value))) {
    return false;
  }
  const Camp& camp = *inBranches.front();
  if (inBranches.size() > 1 && inBranches.size() == camps.size()) {
    finding.help("same_in_each_branch"_code,
                 "The ranks took different branches. Make the same calls in each, or let all ranks "
                 "take the same one.");
  } else {
    finding.help(
        "branch_for_all"_code, "Every rank must make the ", nameOf(*camp.call), " at ",
        placeAmong(*camp.call, camps),
        ", or none. Make it whatever the condition, or give all ranks the same condition.");
  }
  return true;
}

}  // namespace checked_nccl
