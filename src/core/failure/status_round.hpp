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
    /// False if a rank was found gone during the round, whose final status the next round may
    /// bring.
    bool complete = true;
  };

  StatusRound(Environment& environment, Peers& peers, OwnStatus& own, Topic::Kind topic)
      : environment_(environment), peers_(peers), own_(own), gather_(peers, {topic}) {}

  bool running() const { return gather_.anyOpen(); }
  /// What each rank had to answer in, in the latest round.
  Time silence() const { return silence_; }

  /// See `Gather::ask`.
  void begin(StatusQuery query, std::set<Rank> scope, const std::set<Rank>& direct, Time silence,
             Time now) {
    std::ranges::copy_if(scope, std::back_inserter(query.died),
                         [&](Rank rank) { return peers_.died(rank); });
    query_ = std::move(query);
    silence_ = silence;
    gather_.ask(query_, std::move(scope), direct, silence, now);
  }

  /// Ends the round once every rank has answered, left, or been silent for too long.
  std::optional<Result> advance(Time now) {
    const std::optional<Gather::Result> gathered = gather_.take(now);
    if (!gathered) {
      return std::nullopt;
    }
    Result result{std::move(query_), {.self = peers_.self()}};
    auto& ranks = result.snapshot.ranks;
    ranks[peers_.self()] = {Presence::Answered, own_.answer(result.query)};
    for (const auto& [rank, content] : gathered->answers) {
      ranks[rank] = {Presence::Answered, std::get<StatusAnswer>(content).status};
    }
    for (const Rank rank : gathered->missing) {
      if (const Departure* gone = peers_.departure(rank); gone == nullptr) {
        ranks[rank] = {environment_.reachable(rank) ? Presence::Frozen : Presence::Unreachable};
      } else if (gone->finalStatus) {
        ranks[rank] = {Presence::Left, gone->finalStatus};
      } else {
        ranks[rank] = {.presence = Presence::Died, .hostLost = gone->hostLost};
        result.complete = result.complete && contains(result.query.died, rank);
      }
    }
    const auto before = std::exchange(activities_, {});
    for (auto& [rank, entry] : ranks) {
      if (entry.presence == Presence::Answered) {
        activities_[rank] = entry.status->activity;
        entry.steady = before.contains(rank) && before.at(rank) == entry.status->activity;
      }
    }
    return result;
  }

  StatusAnswer answer(const StatusQuery& query) {
    StatusAnswer answer{own_.answer(query)};
    for (const Rank rank : query.died) {
      if (const Departure* gone = peers_.departure(rank); gone != nullptr && gone->finalStatus) {
        RARE_BRANCH("a farewell is passed on");
        answer.finalStatuses.push_back(gone->finalStatus);
      }
    }
    return answer;
  }

  /// Returns whether that may have been the round's last answer.
  bool receive(const Answer& answer, Time now) {
    for (const StatusPtr& finalStatus : std::get<StatusAnswer>(answer.content).finalStatuses) {
      peers_.noteGone(finalStatus->rank, {now, finalStatus});
    }
    gather_.receive(answer, now);
    return gather_.allAnswered();
  }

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
