// The wait-for graph: who is held up by whom, across groups, collectives and transfers.

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "core/diagnosis.hpp"
#include "core/text.hpp"

namespace checked_nccl {
namespace {

/// The ranks that a wait is provably waiting for.
struct Blockers {
  Ranks ranks;
  bool anyOne = false;  ///< One of them is enough, as for an any-source recv.
};

Blockers collectiveBlockers(const Census& census, const Wait& wait) {
  Blockers blockers;
  for (const Rank member : wait.members) {
    const LaneStatus* lane = census.lane(member, wait.ticket.lane);
    if (lane == nullptr || lane->posted <= wait.ticket.number) {
      blockers.ranks.push_back(member);
    }
  }
  return blockers;
}

Blockers transferBlockers(const Census& census, Rank rank, const Wait& wait) {
  const Call& call = *wait.call;
  Blockers blockers{call.peer == kAnyRank ? without(wait.members, {rank}) : Ranks{call.peer}, true};
  for (const Rank peer : blockers.ranks) {
    const LaneStatus* lane = census.lane(peer, wait.ticket.lane);
    if (lane == nullptr) {
      continue;
    }
    // A send is stuck if the receiver holds its offer and has no recv for it. A recv is stuck if
    // the sender has no send for it. In any other state, a message of ours is still on its way.
    const bool listed = std::ranges::any_of(lane->open, [&](const OpenTransfer& open) {
      const bool sameTag = open.call->op == Op::Send && open.call->tag == call.tag;
      return call.op == Op::Send ? sameTag && open.from == rank && open.number <= wait.ticket.number
                                 : sameTag && open.from == peer && open.call->peer == rank;
    });
    if (lane->openCut || listed != (call.op == Op::Send)) {
      return {};
    }
  }
  return blockers;
}

Blockers blockersOf(const Census& census, Rank rank, const Wait& wait) {
  if (wait.matched) {
    return {};
  }
  return wait.ticket.transfer ? transferBlockers(census, rank, wait)
                              : collectiveBlockers(census, wait);
}

/// Like `blockersOf`, but an operation that is running is held up by ranks that have gone silent.
Ranks delayersOf(const Census& census, Rank rank, const Wait& wait) {
  if (!wait.matched) {
    return blockersOf(census, rank, wait).ranks;
  }
  const bool onePeer = wait.ticket.transfer && wait.call->peer != kAnyRank;
  Ranks ranks = onePeer ? Ranks{wait.call->peer} : wait.members;
  std::erase_if(ranks, [&](Rank other) {
    return census.status(other) != nullptr || census.presence(other) == Presence::Unasked;
  });
  return ranks;
}

Wait ownWait(const Evidence& evidence) {
  return {.ticket = evidence.need.ticket,
          .call = evidence.need.call,
          .members = evidence.lane.members,
          .matched = evidence.need.matched};
}

/// How sure it is that nothing but its waits could move this rank.
Proof proofFor(const Status& status) {
  if (!status.sample || status.sample->holdsGil) {
    return Proof::OtherThreads;
  }
  Proof proof = Proof::Certain;
  for (const ThreadState& thread : status.sample->threads) {
    if (std::ranges::count(status.waits, thread.id, &Wait::thread) == 0) {
      const bool idle = thread.daemon && !thread.madeCalls;
      proof = std::max(proof, idle ? Proof::IdleThreads : Proof::OtherThreads);
    }
  }
  return proof;
}

/// The first rank in `stuck` that keeps this wait from ending.
std::optional<Rank> stuckOn(const Census& census, Rank rank, const Wait& wait,
                            const std::set<Rank>& stuck) {
  const Blockers blockers = blockersOf(census, rank, wait);
  const auto first =
      std::ranges::find_if(blockers.ranks, [&](Rank r) { return stuck.contains(r); });
  const bool rescuable = blockers.anyOne && std::ranges::any_of(blockers.ranks, [&](Rank r) {
                           return !stuck.contains(r) && !census.departed(r, wait.ticket.lane);
                         });
  return first == blockers.ranks.end() || rescuable ? std::nullopt : std::optional(*first);
}

/// The largest set of ranks of which every wait needs a rank in the set. Each has been seen twice
/// with no activity between, so there was one moment at which all were in these waits together.
std::set<Rank> stuckRanks(const Census& census, Proof proof) {
  std::set<Rank> stuck;
  for (const auto& [rank, entry] : census.ranks) {
    if (entry.presence == Presence::Answered && entry.steady && !entry.status->busy &&
        !entry.status->waits.empty() && proofFor(*entry.status) <= proof) {
      stuck.insert(rank);
    }
  }
  const auto mayMove = [&](Rank rank) {
    return std::ranges::any_of(census.status(rank)->waits, [&](const Wait& wait) {
      return wait.bounded || !stuckOn(census, rank, wait, stuck);
    });
  };
  for (std::size_t before = 0; before != stuck.size();) {
    before = stuck.size();
    for (auto rank = stuck.begin(); rank != stuck.end();) {
      rank = mayMove(*rank) ? stuck.erase(rank) : std::next(rank);
    }
  }
  return stuck;
}

Row edgeRow(const Census& census, Rank rank, const Wait& wait, const Ranks& awaited) {
  const LaneStatus* lane = census.lane(rank, wait.ticket.lane);
  const std::string group = lane != nullptr ? lane->name : "?";
  return {.ranks = {rank},
          .call = wait.call,
          .state = cat("waits for ", rankList(awaited), " in ",
                       wait.ticket.transfer ? cat("group \"", group, "\"")
                                            : callName(group, wait.ticket.number))};
}

/// Follows waits from `start` until they close, and returns the loop, lowest rank first.
Ranks cycleFrom(const Census& census, Rank start, const std::set<Rank>& stuck) {
  Ranks path;
  Rank rank = start;
  while (!contains(path, rank)) {
    path.push_back(rank);
    rank = stuckOn(census, rank, census.status(rank)->waits.front(), stuck).value_or(rank);
  }
  path.erase(path.begin(), std::ranges::find(path, rank));
  std::rotate(path.begin(), std::ranges::min_element(path), path.end());
  return path;
}

/// Two ranks that wait in different lanes of one group have chosen different devices.
void blameDevices(const Census& census, const Wait& a, const Wait& b, Finding& finding) {
  std::vector<Ranks> sides(2);
  finding.rows.clear();
  for (const auto& [rank, entry] : census.ranks) {
    for (const Wait& wait : entry.status ? entry.status->waits : std::vector<Wait>{}) {
      if (wait.ticket == a.ticket || wait.ticket == b.ticket) {
        sides[wait.ticket == a.ticket ? 0 : 1].push_back(rank);
        addRow(finding.rows, {.ranks = {rank}, .call = wait.call});
      }
    }
  }
  finding.kind = Kind::Mismatch;
  finding.marked = Field::Device;
  finding.suspects = minority(sides);
  finding.summary = cat(finding.suspects.empty() ? "the ranks" : rankList(finding.suspects),
                        agree(finding.suspects, " differs", " differ"), " in device");
  finding.helps = {"Move the tensor to the same type of device on every rank."};
}

Diagnosis describeCycle(const Evidence& evidence, const Ranks& cycle) {
  const Census& census = evidence.census;
  Diagnosis diagnosis{.finding = evidence.finding(Kind::Deadlock)};
  Finding& finding = diagnosis.finding;
  std::vector<const Wait*> waits;
  for (std::size_t i = 0; i < cycle.size(); ++i) {
    const Wait& wait = census.status(cycle[i])->waits.front();
    waits.push_back(&wait);
    finding.rows.push_back(edgeRow(census, cycle[i], wait, {cycle[(i + 1) % cycle.size()]}));
    diagnosis.audience.insert(diagnosis.audience.end(), wait.members.begin(), wait.members.end());
    if (const LaneStatus* lane = census.lane(cycle[i], wait.ticket.lane)) {
      diagnosis.groups.push_back(lane->group);
    }
  }
  finding.summary = rankList(cycle) + agree(cycle, " waits for itself", " wait for each other");
  const auto transfers = std::ranges::count_if(waits, [](auto* w) { return w->ticket.transfer; });
  const Wait& a = *waits.front();
  const Wait& b = *waits.back();
  if (transfers == 0 && diagnosis.groups.size() == 2 && a.ticket.lane != b.ticket.lane &&
      diagnosis.groups[0] == diagnosis.groups[1] && a.call->device != b.call->device) {
    blameDevices(census, a, b, finding);
  } else if (transfers == 2 && cycle.size() == 2 && a.call->op != b.call->op &&
             a.ticket.lane == b.ticket.lane) {
    finding.helps.push_back(cat("A send and its recv must have the same tag, and these have ",
                                a.call->tag, " and ", b.call->tag, "."));
  } else if (std::cmp_equal(transfers, waits.size())) {
    finding.helps.emplace_back(
        "send and recv both block. Let one rank send first and its peer receive first, or use "
        "isend and irecv.");
  } else {
    finding.helps.emplace_back(
        "Ranks must make their blocking calls in the same order, across groups and including send "
        "and recv.");
  }
  return diagnosis;
}

/// Notes calls that a late rank has made and that nobody has met, which often explain its lateness.
void noteOpenCalls(const Evidence& evidence, Rank rank, Finding& finding) {
  const Status* status = evidence.census.status(rank);
  for (const LaneStatus& lane : status != nullptr ? status->lanes : std::vector<LaneStatus>{}) {
    const CallPtr open = lane.calls.empty() ? nullptr : lane.calls.back().call;
    if (lane.failure) {
      finding.notes.push_back(cat("rank ", rank, " had an earlier error: ",
                                  lane.failure->text.substr(0, lane.failure->text.find('\n'))));
    } else if (open && lane.id != evidence.lane.id && lane.calls.back().seq >= lane.finished) {
      finding.notes.push_back(cat("rank ", rank, " has an open ", spell(*open).text, " in group \"",
                                  lane.name, "\", from ", place(open->site->stack)));
    }
  }
}

}  // namespace

std::optional<Cycle> diagnoseCycle(const Evidence& evidence) {
  const Census& census = evidence.census;
  for (const Proof proof : {Proof::Certain, Proof::IdleThreads, Proof::OtherThreads}) {
    const std::set<Rank> stuck = stuckRanks(census, proof);
    if (const auto start = stuckOn(census, census.self, ownWait(evidence), stuck)) {
      return Cycle{describeCycle(evidence, cycleFrom(census, *start, stuck)), proof};
    }
  }
  return std::nullopt;
}

bool waitsForAsker(const Census& census, Rank rank) {
  std::set<Rank> seen = {rank};
  for (std::deque<Rank> queue = {rank}; !queue.empty(); queue.pop_front()) {
    const auto entry = census.ranks.find(queue.front());
    if (entry == census.ranks.end() || !entry->second.steady) {
      continue;
    }
    for (const Wait& wait : entry->second.status->waits) {
      const Blockers blockers = blockersOf(census, entry->first, wait);
      if (!blockers.anyOne || blockers.ranks.size() == 1) {
        std::ranges::copy_if(blockers.ranks, std::back_inserter(queue),
                             [&](Rank next) { return seen.insert(next).second; });
      }
    }
  }
  return seen.contains(census.self);
}

Diagnosis diagnoseLateness(const Evidence& evidence, Time waited) {
  constexpr std::size_t kMostNotes = 4;
  const Census& census = evidence.census;
  const Need& need = evidence.need;
  Finding finding = evidence.finding(Kind::Timeout);
  finding.rows = need.ticket.transfer
                     ? std::vector<Row>{{.ranks = {census.self}, .call = need.call}}
                     : census.rows(evidence.lane.members, evidence.lane.id, evidence.seq());
  const Ranks first = delayersOf(census, census.self, ownWait(evidence));

  // A rank that is itself waiting is only passing the delay on.
  std::set<Rank> seen(first.begin(), first.end());
  for (std::deque<Rank> queue(first.begin(), first.end()); !queue.empty(); queue.pop_front()) {
    const Rank rank = queue.front();
    const Status* status = census.status(rank);
    const Wait* wait = status != nullptr && !status->waits.empty() ? status->waits.data() : nullptr;
    const Ranks awaited = wait != nullptr ? delayersOf(census, rank, *wait) : Ranks{};
    if (awaited.empty()) {
      finding.suspects.push_back(rank);
      continue;
    }
    addRow(finding.rows, edgeRow(census, rank, *wait, awaited));
    std::ranges::copy_if(awaited, std::back_inserter(queue),
                         [&](Rank next) { return seen.insert(next).second; });
  }
  finding.suspects = sorted(finding.suspects);
  for (Row& row : census.absences(finding.suspects, evidence.lane.id)) {
    finding.rows.push_back(std::move(row));
  }
  for (const Rank rank : finding.suspects) {
    noteOpenCalls(evidence, rank, finding);
  }
  // A rank that has just been given an error of its own is a victim, and has only timed out first.
  const auto victim = [&](Rank rank) {
    return census.status(rank) != nullptr && census.status(rank)->cause;
  };
  if (!std::ranges::all_of(finding.suspects, victim)) {
    std::erase_if(finding.suspects, victim);
  }
  finding.notes.resize(std::min(finding.notes.size(), kMostNotes));

  const Ranks& late = finding.suspects.empty() ? first : finding.suspects;
  if (late.empty()) {
    finding.summary = cat("every rank made the call, but it has not ended after ", seconds(waited));
    finding.helps.emplace_back("Check the network between the ranks.");
  } else {
    finding.summary = cat("waited ", seconds(waited), " for ", rankList(late));
    finding.helps.push_back(cat("If ", rankList(late), agree(late, " is", " are"),
                                " only slow, raise timeout= for this group."));
  }
  return {.finding = std::move(finding)};
}

}  // namespace checked_nccl
