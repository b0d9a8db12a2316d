#include "core/diagnosis/wait_graph.hpp"

#include <algorithm>
#include <set>

#include "core/base/text.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

Blockers collectiveBlockers(const Snapshot& snapshot, const Wait& wait) {
  Blockers blockers;
  for (const Rank member : snapshot.members(wait.callId.lane)) {
    const LaneStatus* lane = snapshot.lane(member, wait.callId.lane);
    if (lane == nullptr || lane->submitted <= wait.callId.number) {
      blockers.ranks.push_back(member);
    }
  }
  return blockers;
}

/// Whether all that two ranks have told each other of their messages in a lane has arrived.
bool haveHeardAll(const Snapshot& snapshot, Id laneId, Rank a, Rank b) {
  const auto exchange = [&](Rank own, Rank peer) {
    const LaneStatus* lane = snapshot.lane(own, laneId);
    return lane != nullptr ? lane->exchangeWith(peer) : Exchange{};
  };
  return exchange(a, b).told == exchange(b, a).heard && exchange(b, a).told == exchange(a, b).heard;
}

Blockers p2pBlockers(const Snapshot& snapshot, Rank rank, const Wait& wait) {
  const Call& call = *wait.call;
  Blockers blockers{call.peer == kAnyRank ? without(snapshot.members(wait.callId.lane), {rank})
                                          : Ranks{call.peer},
                    true};
  for (const Rank peer : blockers.ranks) {
    const LaneStatus* lane = snapshot.lane(peer, wait.callId.lane);
    if (lane == nullptr) {
      continue;
    }
    // A send is stuck if the receiver holds its offer and has no recv for it. A recv is stuck if
    // the sender has no send for it. In any other state, a message of ours is still on its way.
    const bool listed = std::ranges::any_of(lane->open, [&](const OpenP2p& open) {
      const bool sameTag = open.call->op == Op::Send && open.call->tag == call.tag;
      return call.op == Op::Send ? sameTag && open.from == rank && open.number <= wait.callId.number
                                 : sameTag && open.from == peer && open.call->peer == rank;
    });
    // The list cannot tell that if it is cut, or if the wait stands for many tags.
    if (lane->openCut || wait.manner != Wait::Manner::Direct
            ? !haveHeardAll(snapshot, wait.callId.lane, rank, peer)
            : listed != (call.op == Op::Send)) {
      return {};
    }
  }
  return blockers;
}

/// Two ranks that wait in different lanes of one group have chosen different devices.
void blameDevices(const Snapshot& snapshot, const Wait& a, const Wait& b, Finding& finding) {
  std::vector<Ranks> sides(2);
  finding.rows.clear();
  for (const auto& [rank, entry] : snapshot.ranks) {
    const auto calling = [&, &status = entry.status](const Wait& wait) {
      return status && (std::ranges::count(status->waits, wait.callId, &Wait::callId) != 0 ||
                        std::ranges::count(status->queue, wait.callId, &Wait::callId) != 0);
    };
    if (calling(a) || calling(b)) {
      const CallId& callId = (calling(a) ? a : b).callId;
      const CallPtr call = snapshot.call(rank, callId.lane, callId.number);
      sides[calling(a) ? 0 : 1].push_back(rank);
      addRow(finding.rows, {.ranks = {rank}, .call = call ? call : (calling(a) ? a : b).call});
    }
  }
  finding.kind = Kind::Mismatch;
  const bool oneOp = info(a.call->op).family == info(b.call->op).family;
  finding.marked = oneOp ? Field::Device : Field::Op;
  finding.suspects = minority(sides);
  finding.summary =
      cat(finding.suspects.empty() ? "the ranks" : rankList(finding.suspects),
          agree(finding.suspects, " differs", " differ"), " in ", name(finding.marked));
  finding.help(info(finding.marked).code, info(finding.marked).help);
}

}  // namespace

const Blockers& WaitGraph::blockers(Rank rank, const Wait& wait) {
  if (wait.matched) {
    return none_;
  }
  const bool p2p = wait.callId.p2p;
  const auto [found, fresh] = known_.try_emplace({wait.callId, p2p ? rank : kAnyRank});
  if (fresh) {
    found->second = p2p ? p2pBlockers(snapshot_, rank, wait) : collectiveBlockers(snapshot_, wait);
  }
  return found->second;
}

Ranks Delays::of(Rank rank, const Wait& wait) {
  const CallId& id = wait.callId;
  if (!wait.matched) {
    return graph_.blockers(rank, wait).ranks;
  }
  const auto [known, fresh] = known_.try_emplace({id, id.p2p ? rank : kAnyRank});
  if (!fresh) {
    return known->second;
  }
  Ranks needed =
      neededRanks({.members = snapshot_.members(id.lane)}, {.callId = id, .peer = wait.call->peer});
  needed.push_back(rank);
  std::set<Rank> delayers;
  std::set<CallId> followed;
  for (const Rank other : needed) {
    const Status* status = snapshot_.status(other);
    const LaneStatus* lane = snapshot_.lane(other, id.lane);
    if (status == nullptr && snapshot_.presence(other) != Presence::Unasked) {
      delayers.insert(other);
    } else if (wait.call->onGpu && lane != nullptr && (id.p2p || lane->finished <= id.number)) {
      for (const Wait& oldest : status->oldestLaunch()) {
        if (oldest.callId.p2p || followed.insert(oldest.callId).second) {
          std::ranges::copy(of(other, oldest), std::inserter(delayers, delayers.end()));
        }
      }
    }
  }
  return known->second = Ranks(delayers.begin(), delayers.end());
}

Wait ownWait(const StuckCall& stuck) {
  return {
      .callId = stuck.pending.callId, .call = stuck.pending.call, .matched = stuck.pending.matched};
}

Row edgeRow(const Snapshot& snapshot, Rank rank, const Wait& wait, const Ranks& awaited) {
  const LaneStatus* lane = snapshot.lane(rank, wait.callId.lane);
  const std::string group = lane != nullptr ? lane->name : "?";
  return {.ranks = {rank},
          .call = wait.call,
          .state = {wait.launch != 0                      ? "gpu_waits"_code
                    : wait.manner == Wait::Manner::Polled ? "polls"_code
                                                          : "waits"_code,
                    cat(wait.launch != 0 ? "its GPU " : "",
                        wait.manner == Wait::Manner::Polled ? "polls for " : "waits for ",
                        rankList(awaited), " in ",
                        wait.callId.p2p ? cat("group \"", group, "\"")
                                        : callName(group, wait.callId.number))}};
}

Diagnosis describeCycle(const StuckCall& stuck, std::vector<Edge> cycle) {
  const Snapshot& snapshot = stuck.snapshot;
  std::rotate(cycle.begin(), std::ranges::min_element(cycle, {}, &Edge::rank), cycle.end());
  Diagnosis diagnosis{.finding = stuck.finding(Kind::Deadlock)};
  Finding& finding = diagnosis.finding;
  Ranks ranks;
  for (std::size_t i = 0; i < cycle.size(); ++i) {
    const auto [rank, wait] = cycle[i];
    ranks.push_back(rank);
    finding.rows.push_back(edgeRow(snapshot, rank, *wait, {cycle[(i + 1) % cycle.size()].rank}));
    const Ranks& members = snapshot.members(wait->callId.lane);
    append(diagnosis.audience, members);
    if (const LaneStatus* lane = snapshot.lane(rank, wait->callId.lane)) {
      diagnosis.groups.push_back(lane->group);
    }
  }
  ranks = sorted(std::move(ranks));  // A rank's thread and its GPU can each be an edge.
  finding.summary = rankList(ranks) + agree(ranks, " waits for itself", " wait for each other");
  const auto p2ps = std::ranges::count_if(cycle, [](auto& e) { return e.wait->callId.p2p; });
  const Wait& a = *cycle.front().wait;
  const Wait& b = *cycle.back().wait;
  if (p2ps == 0 && diagnosis.groups.size() == 2 && a.callId.lane != b.callId.lane &&
      diagnosis.groups[0] == diagnosis.groups[1] && a.call->device != b.call->device) {
    blameDevices(snapshot, a, b, finding);
  } else if (p2ps == 2 && cycle.size() == 2 && a.call->op != b.call->op &&
             a.callId.lane == b.callId.lane && a.call->tag != b.call->tag) {
    finding.help("same_tag"_code, "A send and its recv must have the same tag, and these have ",
                 a.call->tag, " and ", b.call->tag, ".");
  } else if (std::cmp_equal(p2ps, cycle.size()) && !a.call->onGpu &&
             std::ranges::all_of(cycle,
                                 [](auto& e) { return e.wait->call->site->origin.nonBlocking; })) {
    finding.help("start_before_waiting"_code,
                 "Each rank waits for its message before it has started the one that its peer "
                 "needs. Start all of them, and then wait.");
  } else if (std::cmp_equal(p2ps, cycle.size())) {
    finding.help(
        "exchange_without_blocking"_code,
        "send and recv both block. Let one rank send first and its peer receive first, or use ",
        a.call->onGpu ? "batch_isend_irecv." : "isend and irecv.");
  } else {
    finding.help(
        "same_blocking_order"_code,
        "Ranks must make their blocking calls in the same order, across groups and including send "
        "and recv.");
  }
  return diagnosis;
}

}  // namespace checked_nccl
