#pragma once

#include "core/diagnosis/overview.hpp"
#include "core/failure/status_round.hpp"

namespace checked_nccl {

/// Asks every rank of the job what it is doing, for a person who wants to know. It has rounds of
/// its own, so no decision about a call rests on it or waits for it.
class Survey {
 public:
  Survey(Environment& environment, Peers& peers, Lanes& lanes, OwnStatus& own)
      : peers_(peers), lanes_(lanes), round_(environment, peers, own, Topic::Kind::Survey) {}

  /// Does nothing while one is under way.
  void begin(Time now);

  void receive(const Answer& answer, Time now);
  void advance(Time now);

  /// The answers, once, when they are all in.
  std::optional<Sight> take() { return std::exchange(sight_, std::nullopt); }

 private:
  void ask(Time now);

  Peers& peers_;
  Lanes& lanes_;
  StatusRound round_;
  std::optional<Time> began_;
  Time nextRound_{};
  std::optional<Sight> sight_;
};

}  // namespace checked_nccl
