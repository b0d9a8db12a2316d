#include "core/failure/abort_barrier.hpp"

#include "core/base/timing.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {

void AbortBarrier::markReady(const Lane& lane, Time deadline) {
  Progress& progress = lanes_[lane.spec().id];
  if (progress.members.empty()) {
    progress.members = lane.spec().members;
    progress.report = lane.failed() ? lane.failure().report->id : 0;
  }
  progress.deadline = std::max(progress.deadline, deadline);
}

void AbortBarrier::receive(const ReadyToAbort& ready) {
  Stage& stage = ready.beyond ? lanes_[ready.lane].beyond : lanes_[ready.lane].within;
  stage.ready.insert(ready.ranks.begin(), ready.ranks.end());
  if (ready.all) {
    stage.complete = true;
    spread(environment_, ready, ready.onward);
  }
}

void AbortBarrier::tick(Time now) {
  for (const auto& own : lanes_) {
    const auto holds = [&](const auto& other) {
      return other.first != own.first && other.second.hasWork && !other.second.within.complete;
    };
    if (!own.second.members.empty()) {
      advance(own.first, false, now);
      if (!own.second.hasWork || std::ranges::none_of(lanes_, holds)) {
        advance(own.first, true, now);
      }
    }
  }
}

/// For a stage that this rank is ready for.
void AbortBarrier::advance(Id lane, bool beyond, Time now) {
  constexpr std::ptrdiff_t kFanIn = 8;
  Progress& progress = lanes_.at(lane);
  Stage& stage = beyond ? progress.beyond : progress.within;
  if (stage.complete) {
    return;
  }
  Ranks living = progress.members;
  std::erase_if(living, [&](Rank rank) {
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
    return !(last.exiting || last.holdsAborts) || now > left->at + kFarewellLimit + kTick;
  });
  std::set<Rank>& ready = stage.ready;
  ready.insert(peers_.self());
  const auto own = std::ranges::find(living, peers_.self());
  if (std::ranges::all_of(living, [&](Rank rank) { return ready.contains(rank); })) {
    living.erase(own);
    receive({.lane = lane, .beyond = beyond, .all = true, .onward = std::move(living)});
  } else if (own != living.begin()) {
    const std::pair news(*(living.begin() + (own - living.begin() - 1) / kFanIn), ready.size());
    if (std::exchange(stage.passed, news) != news) {
      environment_.send(news.first, ReadyToAbort{lane, beyond, {ready.begin(), ready.end()}});
    }
  }
}

Time AbortBarrier::heldUntil() const {
  Time until{};
  for (const auto& own : lanes_) {
    const auto isAborted = [&](const auto& other) {
      return other.second.hasWork && other.second.report == own.second.report;
    };
    if (!own.second.beyond.complete && std::ranges::any_of(lanes_, isAborted)) {
      until = std::max(until, own.second.deadline);
    }
  }
  return until;
}

bool AbortBarrier::holdsAborts() const {
  return std::ranges::count_if(lanes_, [](const auto& entry) {
           return entry.second.hasWork && !entry.second.beyond.complete;
         }) > 1;
}

}  // namespace checked_nccl
