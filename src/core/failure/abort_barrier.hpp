#pragma once

#include "core/protocol/gather.hpp"
#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Finds out when every rank that an abort can reach is ready for it. An aborted kernel hands
/// unfinished data to its peers' kernels, which end as if all were well, and pass it on to the
/// other lanes on their GPUs, however long the chain.
///
/// So each lane gathers in rounds, and a member that has work in several lanes carries what each
/// has found to the others. It is over once all the lanes that are reached are clear. That goes on
/// after a lane has closed.
class AbortBarrier {
 public:
  explicit AbortBarrier(Peers& peers) : peers_(peers) {}

  /// This rank takes part from now on, and is not ready until it is `set` so.
  void join(const LaneSpec& lane, Time now);
  /// With `hasWork`, its GPU has work of the lane that an abort would release.
  void set(Id lane, bool hasWork, bool ready);

  /// Whether some member has begun.
  bool knows(Id lane) const { return lanes_.contains(lane); }
  bool agreed(Id lane) const { return lanes_.at(lane).decided.agreed; }
  /// When a round last ended, which takes an answer from every living member.
  Time lastHeard(Id lane) const { return lanes_.at(lane).heard; }
  /// Whether this rank's GPU could carry an abort from one lane to another.
  bool holdsAborts() const;

  /// `open` says that this rank has the lane, and so may yet join.
  void receive(Rank from, const Question& question, bool open);
  void receive(const Answer& answer, bool open, Time now);
  void receive(const Decision& decision, Time now);
  void tick(Time now);

 private:
  struct Progress {
    Progress(AbortBarrier& barrier, Id lane);

    Ranks members;          ///< Empty until this rank joins.
    std::set<Rank> absent;  ///< Members that do not have the lane.
    Gather gather;
    bool hasWork = false;
    bool ready = false;
    Readiness decided{.ready = false};
    std::uint64_t round = 0;  ///< The first that is not decided.
    bool answered = false;
    Time heard{};
    /// The departures that this rank knew of, and its lanes with work, as of its last answer.
    std::pair<std::size_t, std::vector<Id>> basis;
  };

  Progress& progressOf(Id lane) { return lanes_.try_emplace(lane, *this, lane).first->second; }
  bool isOut(Rank rank) const;
  bool declines(Rank asker, const Topic& topic, bool open);
  void answer(Id lane, Progress& progress);
  void coordinate(Id lane, Progress& progress, Time now);
  void repeatDecision(Progress& progress);

  Peers& peers_;
  Time now_{};
  std::size_t departures_ = 0;
  std::map<Id, Progress> lanes_;
};

}  // namespace checked_nccl
