// Cycles that run through the queues of GPUs. A GPU call returns at once, so no thread is seen to
// wait: a thread that is blocked in .item() looks busy.

#include <algorithm>
#include <set>
#include <utility>

#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/wait_graph.hpp"

namespace checked_nccl {
namespace {

/// Whether no member can finish the call before all have started it.
bool needsEveryone(const Call& call) {
  return info(call.op).waitsForAll &&
         std::ranges::all_of(call.tensors, [](auto& t) { return t.numel() != 0; });
}

class Search {
 public:
  /// With `proven`, the search follows only edges that no later call can remove.
  Search(const Snapshot& snapshot, bool proven)
      : snapshot_(snapshot), graph_(snapshot), proven_(proven) {}

  /// Returns whether a cycle was found, which is then `path`. With `gpuOnly`, the rank has launched
  /// what is awaited, so what its threads wait for is no part of a cycle.
  bool visit(Rank rank, bool gpuOnly) {
    const auto closes = [&](const Edge& edge) {
      return edge.rank == rank && (!gpuOnly || edge.wait->launch != 0);
    };
    if (const auto start = std::ranges::find_if(path, closes); start != path.end()) {
      if (std::none_of(start, path.end(),
                       [](const Edge& edge) { return edge.wait->launch != 0; })) {
        return false;
      }
      path.erase(path.begin(), start);
      return true;
    }
    const auto entry = snapshot_.ranks.find(rank);
    if (entry == snapshot_.ranks.end() || entry->second.presence != Presence::Answered ||
        (!proven_ && !entry->second.steady) || !visited_.emplace(rank, gpuOnly).second) {
      return false;
    }
    const Status& status = *entry->second.status;
    const auto follows = [&](const Wait& wait) { return follow(rank, wait); };
    return std::ranges::any_of(status.oldestLaunch(), follows) ||
           (!proven_ && !gpuOnly && std::ranges::any_of(status.waits, follows));
  }

  std::vector<Edge> path;

 private:
  bool follow(Rank rank, const Wait& wait) {
    if (wait.bounded || (!wait.callId.p2p && exhausted_.contains(wait.callId))) {
      return false;
    }
    path.push_back({rank, &wait});
    const auto visits = [&](Rank other) { return visit(other, false); };
    if (std::ranges::any_of(holders(rank, wait), [&](Rank other) { return visit(other, true); }) ||
        (!proven_ && std::ranges::any_of(graph_.blockers(rank, wait).ranks, visits))) {
      return true;
    }
    path.pop_back();
    exhausted_.insert(wait.callId);
    return false;
  }

  /// The ranks that have launched their side of a call behind another call that has not ended.
  Ranks holders(Rank rank, const Wait& wait) const {
    if (wait.launch == 0 || (proven_ && !needsEveryone(*wait.call))) {
      return {};
    }
    const auto sameCall = [&](const Wait& other) {
      return wait.callId.p2p ? other.callId.lane == wait.callId.lane && other.callId.p2p &&
                                   other.call->op != wait.call->op && other.call->peer == rank
                             : other.callId == wait.callId;
    };
    Ranks ranks = wait.callId.p2p ? Ranks{wait.call->peer} : snapshot_.members(wait.callId.lane);
    std::erase_if(ranks, [&](Rank other) {
      const Status* status = snapshot_.status(other);
      if (status == nullptr) {
        return true;
      }
      const auto found = std::ranges::find_if(status->queue, sameCall);
      return found == status->queue.end() || found->launch == status->queue.front().launch ||
             (proven_ && (found->stream == 0 || found->stream != status->queue.front().stream));
    });
    return ranks;
  }

  const Snapshot& snapshot_;
  WaitGraph graph_;
  bool proven_;
  std::set<std::pair<Rank, bool>> visited_;
  std::set<CallId> exhausted_;
};

}  // namespace

std::optional<Cycle> diagnoseQueues(const StuckCall& stuck) {
  for (const Proof proof : {Proof::Certain, Proof::Gpu}) {
    Search search(stuck.snapshot, proof == Proof::Certain);
    if (!search.visit(stuck.snapshot.self, false)) {
      continue;
    }
    Cycle cycle{describeCycle(stuck, std::move(search.path)), proof};
    cycle.diagnosis.finding.note(
        proof == Proof::Certain ? "crossed_on_stream"_code : "blocked_behind_gpu"_code,
        proof == Proof::Certain
            ? "each rank has launched the call that the other needs later, on the same stream"
            : "a thread that waits for the GPU, as in .item(), is blocked behind such a call");
    return cycle;
  }
  return std::nullopt;
}

}  // namespace checked_nccl
