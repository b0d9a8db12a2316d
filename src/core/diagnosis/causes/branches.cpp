// The commonest cause of a fault: some ranks took a branch with an extra call, or without one.

#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/split_point.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kLongestShift = 8;

/// The ranks, by their stack at the split point. None unless that can explain the finding.
std::vector<SameStack> stacksAtSplit(const StuckCall& stuck, const Finding& finding) {
  if (!info(finding.kind).outOfStep || stuck.pending.callId.p2p || stuck.pending.matched ||
      anyCall(finding,
              [](auto& call) { return call.op == Op::Unreduced || call.op == Op::NewGroup; })) {
    return {};
  }
  const std::optional<SplitPoint> splitPoint = findSplitPoint(stuck);
  if (splitPoint && !mayBeApart(stuck.rows(splitPoint->telling))) {
    return stacksAt(stuck, splitPoint->telling);
  }
  return finding.kind == Kind::Skipped || finding.marked == Field::Op ? stacksAt(stuck, stuck.seq())
                                                                      : std::vector<SameStack>{};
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
  explicit Sequences(const StuckCall& stuck) : traces_(stuck), now_(stuck.seq()) {}

  CallPtr at(Rank rank, Seq seq) const { return traces_.snapshot.call(rank, traces_.lane.id, seq); }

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

  const StuckCall& traces_;
  const Seq now_;
};

/// Whether all ranks have made this call before, so that it is part of their routine.
bool isUsual(const StuckCall& stuck, const SameStack& sameStack) {
  const std::optional<SplitPoint> splitPoint = findSplitPoint(stuck);
  return !stuck.pending.callId.p2p &&
         Sequences(stuck).hasMade(sameStack.ranks.front(), sameStack.call,
                                  splitPoint ? splitPoint->first : stuck.seq());
}

/// The branch that these ranks are in and their rivals are not. With no rival, the others have
/// left, and only a new call under a condition on the rank says anything.
ActiveClause branchOf(const StuckCall& stuck, const SameStack& sameStack,
                      const std::vector<SameStack>& stacks) {
  const Site& own = *sameStack.call->site;
  const Site& rival =
      stacks.size() == 1 ? *unknownSite() : *stacks[&sameStack == stacks.data() ? 1 : 0].call->site;
  const ActiveClause branch = comparePaths(own, rival).branch;
  const bool isArm = branch && branch.clause->type == Clause::Type::Branch;
  if (stacks.size() == 1) {
    return isArm && branch.asksForRank() && !isUsual(stuck, sameStack) ? branch : ActiveClause{};
  }
  // If the rival has left these ranks' loop, it may well have taken the same branches in there.
  return branch.asksForRank() || (isArm && !comparePaths(rival, own).leftLoop) ? branch
                                                                               : ActiveClause{};
}

}  // namespace

void noteBranches(const StuckCall& stuck, Finding& finding) {
  const std::vector<SameStack> stacks = stacksAtSplit(stuck, finding);
  for (std::size_t i = 0; i < std::min<std::size_t>(stacks.size(), 3); ++i) {
    if (const ActiveClause branch = branchOf(stuck, stacks[i], stacks)) {
      finding.note("in_branch"_code, "the ", nameOf(*stacks[i].call), " on ",
                   rankList(stacks[i].ranks), branch.relation());
    }
  }
}

bool blameFeature(const StuckCall& stuck, Finding& finding) {
  std::vector<SameStack> stacks = stacksAtSplit(stuck, finding);
  for (const Row& row : finding.kind == Kind::Deadlock ? finding.rows : std::vector<Row>{}) {
    stacks.push_back({row.ranks, row.call});
  }
  const auto featureOf = [](const SameStack& sameStack) {
    return sameStack.call->site->origin.feature;
  };
  const auto inBranch = [&](const SameStack& sameStack) {
    return static_cast<bool>(branchOf(stuck, sameStack, stacks));
  };
  for (auto sameStack = stacks.rbegin(); sameStack != stacks.rend(); ++sameStack) {
    const Feature feature = featureOf(*sameStack);
    if (feature == Feature::None || isP2p(sameStack->call->op) ||
        std::ranges::count(stacks, feature, featureOf) != 1) {
      continue;
    }
    // Otherwise these ranks may be doing just what all should, and the others not.
    const bool few = finding.suspects.empty() ||
                     contains(finding.suspects, sameStack->ranks.front()) || stacks.size() == 1;
    if (inBranch(*sameStack) ||
        (few && (feature == Feature::Compile ||
                 (std::ranges::none_of(stacks, inBranch) && !isUsual(stuck, *sameStack))))) {
      finding.help("feature_needs_all"_code, rankList(sameStack->ranks), " entered ",
                   info(feature).name, " at ", place(sameStack->call->site->stack),
                   ", which communicates, but not all others did. ", info(feature).advice);
      return true;
    }
  }
  return false;
}

bool blameOddCall(const StuckCall& stuck, Finding& finding) {
  const std::vector<SameStack> stacks = stacksAtSplit(stuck, finding);
  const std::optional<SplitPoint> splitPoint = findSplitPoint(stuck);
  if (stacks.size() != 2 || !splitPoint) {
    return false;
  }
  const Sequences calls(stuck);
  const std::array ranks = {stacks[0].ranks.front(), stacks[1].ranks.front()};
  std::optional<std::size_t> late;
  for (const Seq from : {splitPoint->first, splitPoint->telling}) {
    // In a loop, trailing by a little is also leading by the rest of a turn.
    const Seq first = calls.lag(ranks[0], ranks[1], from);
    const Seq second = calls.lag(ranks[1], ranks[0], from);
    if (!late && first != second) {
      late = second == 0 || (first != 0 && first < second) ? 0 : 1;
    }
  }
  if (const bool second = calls.jumpsAhead(ranks[0], ranks[1]);
      splitPoint->first == stuck.seq() && second != calls.jumpsAhead(ranks[1], ranks[0])) {
    late = second ? 1 : 0;
  }
  if (!late) {
    return false;
  }
  const SameStack& makers = stacks[*late];
  const SameStack& others = stacks[1 - *late];
  const bool skipped = makers.ranks.size() != others.ranks.size()
                           ? makers.ranks.size() > others.ranks.size()
                           : calls.hasMade(others.ranks.front(), makers.call, splitPoint->first);
  const Ranks& odd = skipped ? others.ranks : makers.ranks;
  finding.help(skipped ? "skipped_call"_code : "extra_call"_code, rankList(odd),
               agree(odd, " seems", " seem"),
               skipped ? " to have skipped the " : " to have made an extra ", nameOf(*makers.call),
               " at ", placeAmong(*makers.call, stacks), ". Every rank must make it, or none.");
  return true;
}

bool blameBranch(const StuckCall& stuck, Finding& finding) {
  const std::vector<SameStack> stacks = stacksAtSplit(stuck, finding);
  std::vector<const SameStack*> inBranches;
  for (const SameStack& sameStack : stacks) {
    if (const ActiveClause branch = branchOf(stuck, sameStack, stacks); branch.asksForRank()) {
      inBranches.insert(inBranches.begin(), &sameStack);
    } else if (branch) {
      inBranches.push_back(&sameStack);
    }
  }
  // Where the values have names, the advice about those is better.
  if (inBranches.empty() ||
      (finding.kind == Kind::Callsite &&
       differingName(stacks.front().call->purpose.value, stacks.back().call->purpose.value))) {
    return false;
  }
  const SameStack& sameStack = *inBranches.front();
  if (inBranches.size() > 1 && inBranches.size() == stacks.size()) {
    finding.help("same_in_each_branch"_code,
                 "The ranks took different branches. Make the same calls in each, or let all ranks "
                 "take the same one.");
  } else {
    finding.help(
        "branch_for_all"_code, "Every rank must make the ", nameOf(*sameStack.call), " at ",
        placeAmong(*sameStack.call, stacks),
        ", or none. Make it whatever the condition, or give all ranks the same condition.");
  }
  return true;
}

}  // namespace checked_nccl
