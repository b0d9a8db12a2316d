#pragma once

#include "core/base/timing.hpp"
#include "core/diagnosis/overview.hpp"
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

inline constexpr Time kBetweenLooks = std::chrono::milliseconds(120);

/// A rank only begins to look at its threads and its GPU when it is asked. One that keeps making
/// calls is placed well enough by the latest.
inline bool owesItsPlace(const Snapshot::Entry& entry) {
  const Status* status = entry.presence == Presence::Answered ? entry.status.get() : nullptr;
  if (status != nullptr && !status->queue.empty() &&
      status->queue.front().reach == Reach::Unknown &&
      status->standstill(status->queue.front()) >= kStandstill) {
    return true;
  }
  if (status == nullptr || status->sample || !status->waits.empty() || status->exiting) {
    return false;
  }
  const Pace* latest = latestPace(*status);
  return latest == nullptr || status->now > latest->lastAt + kBetweenLooks;
}

/// Asks every rank of the job what it is doing, for a person who wants to know. It has rounds of
/// its own, so no decision about a call rests on it or waits for it.
class JobStatusGather {
 public:
  JobStatusGather(Environment& environment, Peers& peers, Lanes& lanes, OwnStatus& own)
      : peers_(peers), lanes_(lanes), round_(environment, peers, own, Topic::Kind::JobStatus) {}

  /// Does nothing while one is under way.
  void begin(Time now) {
    if (!began_) {
      began_ = nextRound_ = now;
      advance(now);
    }
  }

  void receive(const Answer& answer, Time now) {
    if (round_.receive(answer, now)) {
      advance(now);
    }
  }

  void advance(Time now) {
    constexpr Time kLastLook = std::chrono::milliseconds(800);
    if (began_ && !round_.running() && now >= nextRound_) {
      ask(now);
    }
    std::optional<StatusRound::Result> result = round_.advance(now);
    if (!result || !began_) {
      return;
    }
    if (now < *began_ + kLastLook &&
        (!result->complete || std::ranges::any_of(
                                  result->snapshot.ranks,
                                  [](const auto& entry) { return owesItsPlace(entry.second); }))) {
      return;
    }
    began_.reset();
    JobStatus& jobStatus = jobStatus_.emplace(JobStatus{std::move(result->snapshot)});
    for (const auto& [id, lane] : lanes_) {
      jobStatus.members[id] = lane.spec().members;
    }
  }

  /// The answers, once, when they are all in.
  std::optional<JobStatus> take() { return std::exchange(jobStatus_, std::nullopt); }

 private:
  void ask(Time now) {
    StatusQuery query{.threads = true, .ofJob = true};
    for (const auto& [id, lane] : lanes_) {  // So that no answer lists these lanes' members.
      query.about.push_back({.lane = id, .p2p = true});
    }
    const Ranks known = peers_.known();
    round_.begin(std::move(query), {known.begin(), known.end()}, {}, kSilence, now);
    nextRound_ = now + kBetweenLooks;
  }

  Peers& peers_;
  Lanes& lanes_;
  StatusRound round_;
  std::optional<Time> began_;
  Time nextRound_{};
  std::optional<JobStatus> jobStatus_;
};

}  // namespace checked_nccl
