#pragma once

#include "core/matching/lane.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Finds out when every living member of a lane is ready for an abort. An aborted kernel hands
/// unfinished data to its peers' kernels, which then end as if all were well.
///
/// Those peers' next kernels pass it on to other lanes. So there is a second stage, for which a
/// member is ready once all its lanes with work on the GPU have passed the first.
///
/// Readiness goes up a tree of the living members. Each message names its ranks, so members who
/// disagree about the tree can delay the end but never hasten it. It goes on after the lane has
/// closed.
class AbortBarrier {
 public:
  AbortBarrier(Environment& environment, const Peers& peers)
      : environment_(environment), peers_(peers) {}

  /// This rank has work of the lane on its GPU, which an abort would release.
  void noteWork(Id lane) { lanes_[lane].hasWork = true; }

  /// This rank is ready. Its own aborts wait for the lane's other members until `deadline` at most.
  void markReady(const Lane& lane, Time deadline);
  void receive(const ReadyToAbort& ready);

  /// Passes on what is new.
  void tick(Time now);

  /// Until when this rank must not abort, unless more is heard. An abort also waits for the other
  /// lanes that the same report has failed, since a peer's GPU may have their calls behind its own.
  Time heldUntil() const;

  /// Whether the peers must hear this rank's second stage even if it says farewell.
  bool holdsAborts() const;

 private:
  struct Stage {
    std::set<Rank> ready;
    std::pair<Rank, std::size_t> passed;  ///< To whom how many ready ranks were last sent.
    bool complete = false;
  };
  struct Progress {
    Ranks members;  ///< Empty until this rank is ready.
    Stage within;
    Stage beyond;
    std::uint64_t report = 0;
    Time deadline{};
    bool hasWork = false;
  };

  void advance(Id lane, bool beyond, Time now);

  Environment& environment_;
  const Peers& peers_;
  std::map<Id, Progress> lanes_;
};

}  // namespace checked_nccl
