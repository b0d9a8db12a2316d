// The commonest cause of a fault: some ranks took a branch with an extra call, or without one.

#include "core/diagnosis/causes.hpp"
#include "core/diagnosis/course.hpp"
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

/// The branch that a camp is in and its rival is not. With no rival, the others have left, and only
/// a condition on the rank says anything.
Turn branchOf(const Camp& camp, const std::vector<Camp>& camps) {
  const Site& rival =
      camps.size() == 1 ? *unknownSite() : *camps[&camp == camps.data() ? 1 : 0].call->site;
  const Turn branch = courseOf(*camp.call->site, rival).branch;
  // If the rival has left this camp's loop, it may well have taken the same branches in there.
  const bool comparable = camps.size() > 1 && !courseOf(rival, *camp.call->site).leftLoop;
  return branch.asksForRank() ||
                 (branch && comparable && branch.clause->type == Clause::Type::Branch)
             ? branch
             : Turn{};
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

}  // namespace

void noteBranches(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  for (std::size_t i = 0; i < std::min<std::size_t>(camps.size(), 3); ++i) {
    if (const Turn branch = branchOf(camps[i], camps)) {
      finding.note("in_branch"_code, "the ", info(camps[i].call->op).name, " on ",
                   rankList(camps[i].ranks),
                   branch.clause->type == Clause::Type::Guard ? " comes after the early exit "
                                                              : " is under ",
                   branch.spelt());
    }
  }
}

bool blameFeature(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  const auto featureOf = [](const Camp& camp) { return camp.call->site->origin.feature; };
  for (auto camp = camps.rbegin(); camp != camps.rend(); ++camp) {
    const Feature feature = featureOf(*camp);
    // Where most ranks are in it, the odd ones have to be seen to pass it by.
    const bool blamed = finding.suspects.empty() ||
                        contains(finding.suspects, camp->ranks.front()) || camps.size() == 1 ||
                        branchOf(*camp, camps);
    if (feature != Feature::None && blamed && std::ranges::count(camps, feature, featureOf) == 1) {
      finding.help("feature_needs_all"_code, "Only ", rankList(camp->ranks), " entered ",
                   info(feature).name, " at ", place(camp->call->site->stack),
                   ", which communicates. ", info(feature).advice);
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
               skipped ? " to have skipped the " : " to have made an extra ",
               info(makers.call->op).name, " at ", placeAmong(*makers.call, camps),
               ". Every rank must make it, or none.");
  return true;
}

bool blameBranch(const Evidence& evidence, Finding& finding) {
  const std::vector<Camp> camps = partedCamps(evidence, finding);
  std::vector<const Camp*> inBranches;
  for (const Camp& camp : camps) {
    if (const Turn branch = branchOf(camp, camps); branch.asksForRank()) {
      inBranches.insert(inBranches.begin(), &camp);
    } else if (branch) {
      inBranches.push_back(&camp);
    }
  }
  if (inBranches.empty()) {
    return false;
  }
  const Camp& camp = *inBranches.front();
  finding.help("branch_for_all"_code, "Every rank must make the ", info(camp.call->op).name, " at ",
               placeAmong(*camp.call, camps),
               ", or none. Move it out of the branch, or make all ranks take the same one.");
  return true;
}

}  // namespace checked_nccl
