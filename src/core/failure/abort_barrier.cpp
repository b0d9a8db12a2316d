#include "core/failure/abort_barrier.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {

AbortBarrier::Progress::Progress(AbortBarrier& barrier, Id lane)
    : within(barrier.peers_, {Topic::Kind::Abort, lane, 0},
             {.members = &members,
              .isOut = [&barrier](Rank rank) { return barrier.isOut(rank, false); }}),
      beyond(barrier.peers_, {Topic::Kind::Abort, lane, 1},
             {.members = &members,
              .isOut = [&barrier](Rank rank) { return barrier.isOut(rank, true); }}) {}

Gather& AbortBarrier::stageOf(const Topic& topic) {
  Progress& progress = progressOf(topic.lane);
  return topic.series == 0 ? progress.within : progress.beyond;
}

bool AbortBarrier::isOut(Rank rank, bool beyond) const {
  const Departure* left = peers_.departure(rank);
  if (left == nullptr || !left->farewell) {
    return left != nullptr;
  }
  // A process that is being ended says farewell while its program is still blocked. One that has
  // only destroyed its groups keeps its GPU.
  const Status& last = *left->farewell;
  if (beyond && last.holdsAborts && !last.exiting) {
    return false;
  }
  return !(last.exiting || last.holdsAborts) || now_ > left->at + kFarewellLimit + kTick;
}

void AbortBarrier::markReady(const Lane& lane, Time deadline) {
  Progress& progress = progressOf(lane.spec().id);
  if (progress.members.empty()) {
    progress.members = lane.spec().members;
    progress.report = lane.failed() ? lane.failure().report->id : 0;
  }
  progress.deadline = std::max(progress.deadline, deadline);
}

void AbortBarrier::tick(Time now) {
  now_ = now;
  const auto advance = [](Gather& stage) {
    if (stage.answer({}, {}); stage.take()) {
      stage.decide({});
    }
  };
  for (auto& own : lanes_) {
    const auto holds = [&](const auto& other) {
      return other.first != own.first && other.second.hasWork && !other.second.within.isDecided({});
    };
    if (!own.second.members.empty()) {
      advance(own.second.within);
      if (!own.second.hasWork || std::ranges::none_of(lanes_, holds)) {
        advance(own.second.beyond);
      }
    }
  }
}

Time AbortBarrier::heldUntil() const {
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

bool AbortBarrier::holdsAborts() const {
  return std::ranges::count_if(lanes_, [](const auto& entry) {
           return entry.second.hasWork && !entry.second.beyond.isDecided({});
         }) > 1;
}

}  // namespace checked_nccl
