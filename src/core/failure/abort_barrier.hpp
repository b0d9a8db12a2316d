#pragma once

#include "core/base/timing.hpp"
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
  void markReady(const Lane& lane, Time deadline) {
    Progress& progress = progressOf(lane.spec().id);
    if (progress.members.empty()) {
      progress.members = lane.spec().members;
      progress.report = lane.failed() ? lane.failure().report->id : 0;
    }
    progress.deadline = std::max(progress.deadline, deadline);
  }

  void receive(const Answer& answer) { stageOf(answer.topic).receive(answer); }
  void receive(const Decision& decision) { stageOf(decision.topic).decide(decision); }

  /// Passes on what is new.
  void tick(Time now) {
    now_ = now;
    const auto advance = [](Gather& stage) {
      if (stage.answer({}, {}); stage.take()) {
        stage.decide({});
      }
    };
    for (auto& own : lanes_) {
      const auto holds = [&](const auto& other) {
        return other.first != own.first && other.second.hasWork &&
               !other.second.within.isDecided({});
      };
      if (!own.second.members.empty()) {
        advance(own.second.within);
        if (!own.second.hasWork || std::ranges::none_of(lanes_, holds)) {
          advance(own.second.beyond);
        }
      }
    }
  }

  /// Until when this rank must not abort, unless more is heard. An abort also waits for the other
  /// lanes that the same report has failed, since a peer's GPU may have their calls behind its own.
  Time heldUntil() const {
    Time until{};
    for (const auto& own : lanes_) {
      const auto isAborted = [&](const auto& other) {
        return other.second.hasWork && other.second.report == own.second.report;
      };
      if (!own.second.beyond.isDecided({}) && std::ranges::any_of(lanes_, isAborted)) {
        until = std::max(until, own.second.deadline);
      }
    }
    return until;
  }

  /// Whether the peers must hear this rank's second stage even if it sends its final status.
  bool holdsAborts() const {
    return std::ranges::count_if(lanes_, [](const auto& entry) {
             return entry.second.hasWork && !entry.second.beyond.isDecided({});
           }) > 1;
  }

 private:
  struct Progress {
    Progress(AbortBarrier& barrier, Id lane)
        : within(barrier.peers_, {Topic::Kind::Abort, lane, 0},
                 {.members = &members,
                  .isOut = [&barrier](Rank rank) { return barrier.isOut(rank, false); }}),
          beyond(barrier.peers_, {Topic::Kind::Abort, lane, 1},
                 {.members = &members,
                  .isOut = [&barrier](Rank rank) { return barrier.isOut(rank, true); }}) {}

    Ranks members;  ///< Empty until this rank is ready.
    Gather within;
    Gather beyond;
    std::uint64_t report = 0;
    Time deadline{};
    bool hasWork = false;
  };

  Progress& progressOf(Id lane) { return lanes_.try_emplace(lane, *this, lane).first->second; }

  Gather& stageOf(const Topic& topic) {
    Progress& progress = progressOf(topic.lane);
    return topic.model == 0 ? progress.within : progress.beyond;
  }

  bool isOut(Rank rank, bool beyond) const {
    const Departure* left = peers_.departure(rank);
    if (left == nullptr || !left->finalStatus) {
      return left != nullptr;
    }
    // A process that is being ended sends its final status while its program is still blocked. One
    // that has only destroyed its groups keeps its GPU.
    const Status& last = *left->finalStatus;
    if (beyond && last.holdsAborts && !last.exiting) {
      return false;
    }
    return !(last.exiting || last.holdsAborts) || now_ > left->at + kFinalStatusLimit + kTick;
  }

  Peers& peers_;
  Time now_{};
  std::map<Id, Progress> lanes_;
};

}  // namespace checked_nccl
