// Ranks that wait in different groups, where they were meant to meet in one.

#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/wait_graph.hpp"

namespace checked_nccl {
namespace {

/// A call that a rank has made, and its peers have not.
struct Unmet {
  Rank rank;
  CallId id;
  CallPtr call;
  const LaneStatus* lane;
};

/// Those of the ranks that the finding shows. One rank stands for the rest of its row.
std::vector<Unmet> unmetCalls(const StuckCall& stuck, const Finding& finding) {
  constexpr std::size_t kMostRows = 32;
  const Snapshot& snapshot = stuck.snapshot;
  std::vector<Unmet> calls;
  for (std::size_t i = 0; i < std::min(finding.rows.size(), kMostRows); ++i) {
    const Rank rank = finding.rows[i].ranks.front();
    const Status* status = snapshot.status(rank);
    if (status == nullptr) {
      continue;
    }
    const auto add = [&](const CallId& id, const CallPtr& call) {
      if (const LaneStatus* lane = status->lane(id.lane); lane != nullptr && call) {
        calls.push_back({rank, id, call, lane});
      }
    };
    if (const CallId& id = stuck.pending.callId; !id.p2p && !stuck.pending.matched) {
      add(id, snapshot.call(rank, id.lane, id.number));
    }
    for (const auto* waits : {&status->waits, &status->queue}) {
      for (const Wait& wait : *waits) {
        wait.matched ? void() : add(wait.callId, wait.call);
      }
    }
  }
  return calls;
}

bool hasMade(const Snapshot& snapshot, Rank member, const CallId& collective) {
  const LaneStatus* lane = snapshot.lane(member, collective.lane);
  return lane != nullptr && lane->submitted > collective.number;
}

/// Whether the call needs that rank, which has not made its side of it.
bool awaits(const Snapshot& snapshot, const Unmet& unmet, Rank rank) {
  if (unmet.id.p2p) {
    return unmet.call->peer == rank;
  }
  return contains(snapshot.members(unmet.id.lane), rank) && !hasMade(snapshot, rank, unmet.id);
}

bool wouldMeet(const Call& a, const Call& b) {
  if (isP2p(a.op) || isP2p(b.op)) {
    return isP2p(a.op) && isP2p(b.op) && a.op != b.op && p2pDifference(a, b) == Field::None;
  }
  return a.device == b.device && !info(a.op).makesGroup && difference(a, b) == Field::None;
}

std::string describe(const Snapshot& snapshot, const Unmet& unmet) {
  return cat("the ", info(unmet.call->op).name, " of rank ", unmet.rank, " is on group \"",
             unmet.lane->name, "\" (", rankList(snapshot.members(unmet.id.lane)), ")");
}

/// The rank's latest detour from the call that would have met this one.
const Detour* detourFrom(const Snapshot& snapshot, const Unmet& unmet, Rank rank) {
  const Status* status = snapshot.status(rank);
  const Op op = unmet.call->op;
  const Detour* latest = nullptr;
  for (std::size_t i = 0; status != nullptr && i < status->detours.size(); ++i) {
    const Detour& detour = status->detours[i];
    const bool meets =
        isP2p(op) ? isP2p(detour.op) && detour.op != op : info(detour.op).family == info(op).family;
    // A rank whose GPU has not got as far as the detour is held up by something else.
    const bool reached = status->queue.empty() || status->queue.front().launch > detour.activity;
    latest = detour.lane == unmet.id.lane && meets && reached ? &detour : latest;
  }
  return latest;
}

constexpr const char* kMakeEveryGroup =
    "Every rank must call new_group for every group, in the same order, even for groups that it is "
    "not in. torch pairs those calls by their count, so after a skipped one none fit.";

}  // namespace

void addMembers(const StuckCall& stuck, std::size_t jobSize, Finding& finding) {
  if (stuck.pending.call->op != Op::NewGroup && stuck.lane.members.size() < jobSize) {
    finding.note("group_members"_code, "group \"", finding.group, "\" is ",
                 rankList(stuck.lane.members), "; all ranks here are global");
  }
}

bool blameRoutine(const StuckCall& stuck, Finding& finding) {
  const Snapshot& snapshot = stuck.snapshot;
  const std::vector<Unmet> calls =
      finding.kind == Kind::Deadlock ? unmetCalls(stuck, finding) : std::vector<Unmet>{};
  const Unmet* usual = nullptr;
  Ranks leavers;
  for (const Unmet& unmet : calls) {
    const Ranks parties = partiesOf(snapshot, unmet.rank, {.callId = unmet.id, .call = unmet.call});
    const Ranks absent = sorted(where(parties, [&](Rank rank) {
      return unmet.id.p2p ? rank != unmet.rank : !hasMade(snapshot, rank, unmet.id);
    }));
    const Ranks off =
        where(absent, [&](Rank rank) { return detourFrom(snapshot, unmet, rank) != nullptr; });
    // If most have left the routine, or ranks on both sides, it may be that all should have.
    if (off.size() > parties.size() - absent.size() ||
        (usual != nullptr && !off.empty() && off != leavers)) {
      return false;
    }
    if (usual == nullptr && !off.empty()) {
      usual = &unmet;
      leavers = off;
    }
  }
  if (std::ranges::none_of(finding.rows,
                           [&](const Row& row) { return contains(leavers, row.ranks.front()); })) {
    return false;
  }
  const Detour& detour = *detourFrom(snapshot, *usual, leavers.front());
  const std::string call =
      cat("the ", info(detour.op).name, " at ", fullPlace(detour.usual->stack));
  finding.suspects = leavers;
  finding.note("left_routine"_code, rankList(leavers), agree(leavers, " has", " have"),
               " left the routine: ", detour.times, " times before, the next call was ", call,
               " in group \"", usual->lane->name, "\", and this time one at ",
               fullPlace(detour.taken->stack));
  // The other causes have more to say of messages, and of a new call that looks like the usual one.
  if (usual->id.p2p || detour.taken->path == detour.usual->path ||
      (detour.isNew && std::ranges::any_of(calls, [&](const Unmet& other) {
         return other.rank == leavers.front() && wouldMeet(*other.call, *usual->call);
       }))) {
    return false;
  }
  const ActiveClause branch = detour.isNew ? comparePaths(*detour.taken, *detour.usual).branch
                                           : comparePaths(*detour.usual, *detour.taken).branch;
  const std::string odd = detour.isNew ? "the call at " + fullPlace(detour.taken->stack) : call;
  if (branch) {
    finding.note("in_branch"_code, odd, branch.relation());
  }
  finding.help(detour.isNew ? "extra_call"_code : "skipped_call"_code, rankList(leavers),
               agree(leavers, " seems", " seem"),
               detour.isNew ? " to be alone in making " : " to have skipped ", odd,
               ". Every rank must make it, or none.");
  return true;
}

bool blameGroups(const StuckCall& stuck, Finding& finding) {
  const Snapshot& snapshot = stuck.snapshot;
  if (finding.kind == Kind::Skipped && stuck.pending.call->op == Op::NewGroup) {
    finding.help("make_every_group"_code, kMakeEveryGroup);
    return true;
  }
  if (finding.kind != Kind::Deadlock && finding.kind != Kind::Mismatch) {
    return false;
  }
  const std::vector<Unmet> calls = unmetCalls(stuck, finding);
  const auto anyPair = [&](auto test) {
    return std::ranges::any_of(calls, [&](const Unmet& a) {
      return std::ranges::any_of(calls, [&](const Unmet& b) {
        return a.lane->group != b.lane->group && awaits(snapshot, a, b.rank) &&
               awaits(snapshot, b, a.rank) && test(a, b);
      });
    });
  };
  const auto lacksGroup = [&](const Unmet& a, const Unmet& b) {
    if (std::ranges::count(snapshot.status(b.rank)->lanes, a.lane->group, &LaneStatus::group) !=
        0) {
      return false;
    }
    finding.note("lacks_group"_code, "rank ", b.rank, " is listed in group \"", a.lane->name,
                 "\", but has no such group");
    finding.help("make_every_group"_code, kMakeEveryGroup);
    return true;
  };
  const auto lookAlike = [&](const Unmet& a, const Unmet& b) {
    if (!wouldMeet(*a.call, *b.call)) {
      return false;
    }
    finding.note("alike_on_two_groups"_code, "two calls look alike, but ", describe(snapshot, a),
                 " and ", describe(snapshot, b));
    const bool anyDefault = a.lane->name == "default" || b.lane->name == "default";
    finding.help(
        "same_group"_code, "If they are meant to meet, pass the same group",
        anyDefault ? "= to both: a call without one is on the default group." : " to both.",
        " If not, make the calls of the two groups in the same order on every rank.");
    return true;
  };
  return anyPair(lacksGroup) || anyPair(lookAlike);
}

}  // namespace checked_nccl
