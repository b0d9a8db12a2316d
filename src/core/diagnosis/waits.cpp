// Who is held up by whom, across groups, collectives and sends and recvs.

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "core/base/text.hpp"
#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/wait_graph.hpp"

namespace checked_nccl {
namespace {

/// How sure it is that nothing but its waits could move this rank.
Proof proofFor(const Status& status) {
  if (std::ranges::count(status.waits, Wait::Manner::Polled, &Wait::manner) != 0) {
    return Proof::Polling;
  }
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

/// The largest set of ranks of which every wait needs a rank in the set. Each has been seen twice
/// with no activity between, so there was one moment at which all were in these waits together.
class StuckRanks {
 public:
  StuckRanks(const Snapshot& snapshot, WaitGraph& graph, Proof proof)
      : snapshot_(snapshot), graph_(graph) {
    for (const auto& [rank, entry] : snapshot.ranks) {
      if (entry.presence == Presence::Answered && entry.steady && !entry.status->busy &&
          !entry.status->waits.empty() && proofFor(*entry.status) <= proof) {
        ranks_.insert(rank);
      }
    }
    const auto mayMove = [&](Rank rank) {
      const Status& status = *snapshot.status(rank);
      const auto mayEnd = [&](const Wait& wait) { return wait.bounded || !holder(rank, wait); };
      return std::ranges::any_of(status.waits, mayEnd) ||
             (proof < Proof::OtherThreads && std::ranges::any_of(status.futures, mayEnd));
    };
    for (std::size_t before = 0; before != ranks_.size();) {
      before = ranks_.size();
      holders_.clear();
      for (auto rank = ranks_.begin(); rank != ranks_.end();) {
        rank = mayMove(*rank) ? ranks_.erase(rank) : std::next(rank);
      }
    }
  }

  /// The first stuck rank that keeps this wait from ending.
  std::optional<Rank> holder(Rank rank, const Wait& wait) {
    const Blockers& blockers = graph_.blockers(rank, wait);
    const auto [known, fresh] = holders_.try_emplace(&blockers);
    if (fresh) {
      const auto first =
          std::ranges::find_if(blockers.ranks, [&](Rank r) { return ranks_.contains(r); });
      const bool rescuable =
          blockers.anyOne && std::ranges::any_of(blockers.ranks, [&](Rank r) {
            return !ranks_.contains(r) && !snapshot_.departed(r, wait.callId.lane);
          });
      known->second =
          first == blockers.ranks.end() || rescuable ? std::nullopt : std::optional(*first);
    }
    return known->second;
  }

  /// Follows waits from `rank` until they close, and returns the loop.
  std::vector<Edge> cycleFrom(Rank rank) {
    std::vector<Edge> path;
    while (std::ranges::count(path, rank, &Edge::rank) == 0) {
      path.push_back({rank, &snapshot_.status(rank)->waits.front()});
      rank = holder(rank, *path.back().wait).value_or(rank);
    }
    path.erase(path.begin(), std::ranges::find(path, rank, &Edge::rank));
    return path;
  }

 private:
  const Snapshot& snapshot_;
  WaitGraph& graph_;
  std::set<Rank> ranks_;
  std::map<const Blockers*, std::optional<Rank>> holders_;
};

/// Notes calls that a late rank has made and that nobody has met, which often explain its lateness.
void noteOpenCalls(const StuckCall& stuck, Rank rank, Finding& finding) {
  const Status* status = stuck.snapshot.status(rank);
  std::set<std::uint64_t> errors;
  for (const LaneStatus& lane : status != nullptr ? status->lanes : std::vector<LaneStatus>{}) {
    const CallPtr open = lane.calls.empty() ? nullptr : lane.calls.back().call;
    if (lane.failure && errors.insert(lane.failure->id).second) {
      finding.note("earlier_error"_code, "rank ", rank,
                   " had an earlier error: ", firstLine(lane.failure->text));
    } else if (!lane.failure && open && lane.id != stuck.lane.id &&
               lane.calls.back().seq >= lane.finished) {
      finding.note("open_call"_code, "rank ", rank, " has an open ", spell(*open).text,
                   " in group \"", lane.name, "\", from ", place(open->site->stack));
    }
  }
}

}  // namespace

Ranks neededRanks(const LaneSpec& lane, const PendingCall& pending) {
  return pending.callId.p2p && pending.peer != kAnyRank ? Ranks{pending.peer} : lane.members;
}

std::optional<Cycle> diagnoseCycle(const StuckCall& stuck) {
  const Snapshot& snapshot = stuck.snapshot;
  WaitGraph graph(snapshot);
  for (const Proof proof :
       {Proof::Certain, Proof::IdleThreads, Proof::OtherThreads, Proof::Polling}) {
    StuckRanks blocked(snapshot, graph, proof);
    if (const auto start = blocked.holder(snapshot.self, ownWait(stuck))) {
      return Cycle{describeCycle(stuck, blocked.cycleFrom(*start)), proof};
    }
  }
  return std::nullopt;
}

void noteDoubt(Cycle& cycle, Time waited) {
  if (cycle.proof != Proof::Certain) {
    cycle.diagnosis.finding.note(
        "cycle_unbroken"_code,
        cycle.proof < Proof::Polling
            ? "other threads or callbacks might have broken the cycle, but none did"
            : "nothing broke the cycle",
        " in ", seconds(waited));
  }
}

bool isBackgroundRecv(const StuckCall& stuck) {
  const PendingCall& pending = stuck.pending;
  const Status* own = stuck.snapshot.status(stuck.snapshot.self);
  if (pending.call->op != Op::Recv || pending.call->onGpu || pending.matched || own == nullptr ||
      !own->sample || !own->sample->knowsDaemons) {
    return false;
  }
  const std::vector<ThreadState>& threads = own->sample->threads;
  const auto waitsHere = [&](const ThreadState& thread) {
    return std::ranges::any_of(own->waits, [&](const Wait& wait) {
      return wait.thread == thread.id && wait.callId == pending.callId;
    });
  };
  const auto waiter = std::ranges::find_if(threads, waitsHere);
  // If all the other threads rest, they can only be waiting for this one.
  return waiter != threads.end() && waiter->daemon &&
         std::ranges::any_of(threads, [&](const ThreadState& thread) {
           return thread.id != waiter->id && !thread.resting;
         });
}

bool waitsForAsker(const Snapshot& snapshot, Rank rank) {
  WaitGraph graph(snapshot);
  std::set<Rank> seen = {rank};
  for (std::deque<Rank> queue = {rank}; !queue.empty(); queue.pop_front()) {
    const auto entry = snapshot.ranks.find(queue.front());
    if (entry == snapshot.ranks.end() || !entry->second.steady) {
      continue;
    }
    for (const Wait& wait : entry->second.status->waits) {
      const Blockers& blockers = graph.blockers(entry->first, wait);
      if (!blockers.anyOne || blockers.ranks.size() == 1) {
        std::ranges::copy_if(blockers.ranks, std::back_inserter(queue),
                             [&](Rank next) { return seen.insert(next).second; });
      }
    }
  }
  return seen.contains(snapshot.self);
}

Ranks connectingRanks(const Snapshot& snapshot) {
  Ranks ranks;
  for (const auto& [rank, entry] : snapshot.ranks) {
    entry.presence == Presence::Answered&& entry.status->connecting ? ranks.push_back(rank)
                                                                    : void();
  }
  return ranks;
}

Diagnosis diagnoseLateness(const StuckCall& stuck, Time waited) {
  constexpr std::size_t kMostNotes = 4;
  const Snapshot& snapshot = stuck.snapshot;
  const PendingCall& pending = stuck.pending;
  Finding finding = stuck.finding(Kind::Timeout);
  finding.rows = pending.callId.p2p
                     ? std::vector<Row>{{.ranks = {snapshot.self}, .call = pending.call}}
                     : stuck.rows(stuck.seq());
  Delays delays(snapshot);
  const Ranks first = delays.of(snapshot.self, ownWait(stuck));
  if (!without(first, neededRanks(stuck.lane, pending)).empty()) {
    finding.note("gpu_held_up"_code,
                 "a GPU has an earlier call to finish first, and that is held up");
  }
  if (const Ranks connecting = connectingRanks(snapshot); !connecting.empty()) {
    finding.note("nccl_connecting"_code, rankList(connecting), agree(connecting, " is", " are"),
                 " still in a step in which NCCL connects");
  }

  // A rank that is itself waiting, or whose GPU is, is only passing the delay on.
  std::set<Rank> seen(first.begin(), first.end());
  for (std::deque<Rank> queue(first.begin(), first.end()); !queue.empty(); queue.pop_front()) {
    const Rank rank = queue.front();
    const Status* status = snapshot.status(rank);
    const Wait* wait = nullptr;
    Ranks awaited;
    for (const auto waits : {&Status::waits, &Status::queue}) {
      if (awaited.empty() && status != nullptr && !(status->*waits).empty()) {
        wait = (status->*waits).data();
        awaited = without(delays.of(rank, *wait), {rank});
      }
    }
    if (awaited.empty()) {
      finding.suspects.push_back(rank);
      continue;
    }
    addRow(finding.rows, edgeRow(snapshot, rank, *wait, awaited));
    std::ranges::copy_if(awaited, std::back_inserter(queue),
                         [&](Rank next) { return seen.insert(next).second; });
  }
  finding.suspects = sorted(finding.suspects);
  append(finding.rows, stuck.absences(finding.suspects));
  for (const Rank rank : finding.suspects) {
    noteOpenCalls(stuck, rank, finding);
  }
  // A rank that has an error of its own is a victim, and has only timed out first.
  const auto victim = [&](Rank rank) {
    return snapshot.status(rank) != nullptr && snapshot.status(rank)->hasError();
  };
  if (!std::ranges::all_of(finding.suspects, victim)) {
    std::erase_if(finding.suspects, victim);
  }
  finding.notes.resize(std::min(finding.notes.size(), kMostNotes));

  ReportPtr known;
  if (!finding.suspects.empty() && std::ranges::all_of(finding.suspects, [&](Rank rank) {
        return victim(rank) && snapshot.status(rank)->stuckBehind;
      })) {
    known = snapshot.status(finding.suspects.front())->stuckBehind;
  }
  const Ranks& late = finding.suspects.empty() ? first : finding.suspects;
  if (late.empty()) {
    finding.summary = cat("every rank made the call, but it has not ended after ", seconds(waited));
    finding.help("call_is_slow"_code, "The calls match. Either the operation is this long, ",
                 pending.call->onGpu ? "a GPU is still at earlier work, " : "",
                 "or the network between the ranks is at fault.");
  } else {
    finding.summary = cat("waited ", seconds(waited), " for ", rankList(late));
    adviseOnLateness(stuck, late, finding);
  }
  return {.finding = std::move(finding), .known = known};
}

}  // namespace checked_nccl
