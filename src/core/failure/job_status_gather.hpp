#pragma once

#include "core/base/timing.hpp"
#include "core/diagnosis/overview.hpp"
#include "core/failure/status_round.hpp"

namespace checked_nccl {

inline constexpr Time kBetweenLooks = std::chrono::milliseconds(120);

/// A rank only begins to look at its threads when it is asked. One that keeps making calls is
/// placed well enough by the latest.
inline bool owesItsPlace(const Snapshot::Entry& entry) {
  const Status* status = entry.presence == Presence::Answered ? entry.status.get() : nullptr;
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
      : peers_(peers),
        lanes_(lanes),
        round_(environment, peers, own, Topic::Kind::JobStatusGather) {}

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
    StatusQuery query{.threads = true, .jobStatusGather = true};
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
