#pragma once

#include "core/diagnosis/snapshot.hpp"
#include "core/failure/own_status.hpp"
#include "core/protocol/gather.hpp"

namespace checked_nccl {

/// Makes a snapshot of the status of some ranks. It knows nothing of why they are asked.
class StatusRound {
 public:
  struct Result {
    StatusQuery query;
    Snapshot snapshot;
    /// False if a rank was found gone during the round, whose farewell the next round may bring.
    bool complete = true;
  };

  StatusRound(Environment& environment, Peers& peers, OwnStatus& own, Topic::Kind topic)
      : environment_(environment), peers_(peers), own_(own), gather_(peers, {topic}) {}

  bool running() const { return gather_.anyOpen(); }
  /// What each rank had to answer in, in the latest round.
  Time silence() const { return silence_; }

  /// See `Gather::ask`.
  void begin(StatusQuery query, std::set<Rank> scope, const std::set<Rank>& direct, Time silence,
             Time now);
  /// Ends the round once every rank has answered, left, or been silent for too long.
  std::optional<Result> advance(Time now);

  StatusAnswer answer(const StatusQuery& query);
  /// Returns whether that may have been the round's last answer.
  bool receive(const Answer& answer, Time now);

 private:
  Environment& environment_;
  Peers& peers_;
  OwnStatus& own_;
  Gather gather_;
  StatusQuery query_;
  Time silence_{};
  std::map<Rank, std::uint64_t> activities_;  ///< As of the last round.
};

}  // namespace checked_nccl
