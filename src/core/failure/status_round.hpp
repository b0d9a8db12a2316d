#pragma once

#include "core/diagnosis/snapshot.hpp"
#include "core/failure/own_status.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Collects the status of some ranks, and answers when others collect. It knows nothing of why they
/// are asked.
///
/// Beyond 32 ranks, a query goes down a tree and the replies come back along it.
class StatusRound {
 public:
  struct Result {
    Query query;
    Snapshot snapshot;
    /// False if a rank was found gone during the round, whose farewell the next round may bring.
    bool complete = true;
  };

  /// A rank has one for its calls and one for surveys, whose rounds have the odd numbers.
  StatusRound(Environment& environment, Peers& peers, OwnStatus& own, bool forSurveys = false)
      : environment_(environment), peers_(peers), own_(own), rounds_(forSurveys ? 1 : 0) {}

  bool hasAsked(const Reply& reply) const { return reply.round % 2 == rounds_ % 2; }

  bool running() const { return round_.has_value(); }

  /// What each rank had to answer in, in the latest round.
  Time silence() const { return silence_; }

  /// Asks the ranks in `scope`. Those in `direct` are not asked through others, so that each one's
  /// reply follows all that it has sent here before. Each has `silence` to answer in.
  void begin(Query query, std::set<Rank> scope, const std::set<Rank>& direct, Time silence,
             Time now);

  /// Ends the round once every rank has answered, left, or been silent for too long.
  std::optional<Result> advance(Time now);

  void answer(Rank from, const Query& query);

  /// Returns whether that may have been the round's last reply.
  bool receive(const Reply& reply, Time now);

 private:
  struct Round {
    Query query;
    std::set<Rank> scope;
    std::map<Rank, StatusPtr> answers;
    Ranks relayed;          ///< Ranks that have only been asked through others.
    std::size_t width = 0;  ///< How many ranks the last try asked directly.
    Time heard{};           ///< The time of the last try or the last reply.
  };

  void askThroughOthers(Time now);
  std::optional<Snapshot::Entry> outcome(Rank rank, Time now) const;

  Environment& environment_;
  Peers& peers_;
  OwnStatus& own_;
  std::optional<Round> round_;
  Time silence_{};
  std::uint64_t rounds_;
  std::map<Rank, Time> unanswered_;           ///< A rank is not asked again until it has answered.
  std::map<Rank, std::uint64_t> activities_;  ///< As of the last round.
};

}  // namespace checked_nccl
