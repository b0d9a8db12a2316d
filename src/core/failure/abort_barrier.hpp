#pragma once

#include "core/matching/lane.hpp"
#include "core/protocol/gather.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Finds out when every living member of a lane is ready for an abort. An aborted kernel hands
/// unfinished data to its peers' kernels, which then end as if all were well.
///
/// Those peers' next kernels pass it on to other lanes. So there is a second stage, for which a
/// member is ready once all its lanes with work on the GPU have passed the first.
///
/// It goes on after the lane has closed.
class AbortBarrier {
 public:
  explicit AbortBarrier(Peers& peers) : peers_(peers) {}

  /// This rank has work of the lane on its GPU, which an abort would release.
  void noteWork(Id lane) { progressOf(lane).hasWork = true; }

  /// This rank is ready. Its own aborts wait for the lane's other members until `deadline` at most.
  void markReady(const Lane& lane, Time deadline);
  void receive(const Answer& answer) { stageOf(answer.topic).receive(answer); }
  void receive(const Decision& decision) { stageOf(decision.topic).decide(decision); }

  /// Passes on what is new.
  void tick(Time now);

  /// Until when this rank must not abort, unless more is heard. An abort also waits for the other
  /// lanes that the same report has failed, since a peer's GPU may have their calls behind its own.
  Time heldUntil() const;

  /// Whether the peers must hear this rank's second stage even if it says farewell.
  bool holdsAborts() const;

 private:
  struct Progress {
    Progress(AbortBarrier& barrier, Id lane);
    Ranks members;  ///< Empty until this rank is ready.
    Gather within;
    Gather beyond;
    std::uint64_t report = 0;
    Time deadline{};
    bool hasWork = false;
  };

  Progress& progressOf(Id lane) { return lanes_.try_emplace(lane, *this, lane).first->second; }
  Gather& stageOf(const Topic& topic);
  bool isOut(Rank rank, bool beyond) const;

  Peers& peers_;
  Time now_{};
  std::map<Id, Progress> lanes_;
};

}  // namespace checked_nccl
