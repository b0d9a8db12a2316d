#pragma once

// The edges of the wait-for graph, which the diagnoses of cycles and of lateness share.

#include <map>
#include <utility>
#include <vector>

#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// The ranks that a wait is provably waiting for.
struct Blockers {
  Ranks ranks;
  bool anyOne = false;  ///< Any one of the ranks is enough, as for an any-source recv.
};

class WaitGraph {
 public:
  explicit WaitGraph(const Snapshot& snapshot) : snapshot_(snapshot) {}

  /// The ranks that have yet to make the call that `rank` waits for. Each answer is worked out
  /// once, and all who wait for one collective get the same object.
  const Blockers& blockers(Rank rank, const Wait& wait);

 private:
  const Snapshot& snapshot_;
  std::map<std::pair<CallId, Rank>, Blockers> known_;
  Blockers none_;
};

/// Like `WaitGraph::blockers`, but a running call is held up by silent ranks, and a GPU call also
/// by whatever holds up the oldest launch on each of its GPUs.
class Delays {
 public:
  explicit Delays(const Snapshot& snapshot) : snapshot_(snapshot), graph_(snapshot) {}

  Ranks of(Rank rank, const Wait& wait);

 private:
  const Snapshot& snapshot_;
  WaitGraph graph_;
  std::map<std::pair<CallId, Rank>, Ranks> known_;
};

struct Edge {
  Rank rank;
  const Wait* wait;
};

/// The asker's own pending call, as a wait.
Wait ownWait(const StuckCall& stuck);

/// "waits for rank 2 in call 3 of group ..."
Row edgeRow(const Snapshot& snapshot, Rank rank, const Wait& wait, const Ranks& awaited);

/// A deadlock with a row for each edge. Each rank waits for the next, and the last for the first.
Diagnosis describeCycle(const StuckCall& stuck, std::vector<Edge> cycle);

}  // namespace checked_nccl
