#include "core/failure/abort_barrier.hpp"

#include "core/base/timing.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {

void AbortBarrier::markReady(const Lane& lane, Time deadline) {
  Progress& progress = lanes_[lane.spec().id];
  if (progress.members.empty()) {
    progress.members = lane.spec().members;
    progress.report = lane.failed() ? lane.failure().report->id : 0;
    progress.ready.insert(peers_.self());
  }
  progress.deadline = std::max(progress.deadline, deadline);
}

void AbortBarrier::receive(const ReadyToAbort& ready) {
  Progress& progress = lanes_[ready.lane];
  progress.ready.insert(ready.ranks.begin(), ready.ranks.end());
  if (ready.all) {
    progress.complete = true;
    spread(environment_, ready, ready.onward);
  }
}

void AbortBarrier::tick(Time now) {
  constexpr std::ptrdiff_t kFanIn = 8;
  // A process that is being ended says farewell while its program is still blocked.
  const auto gone = [&](Rank rank) {
    const Departure* left = peers_.departure(rank);
    return left != nullptr &&
           (!left->farewell || !left->farewell->exiting || now > left->at + kFarewellLimit + kTick);
  };
  for (auto& [lane, progress] : lanes_) {
    if (progress.complete || progress.members.empty()) {
      continue;
    }
    Ranks living = progress.members;
    std::erase_if(living, gone);
    const std::set<Rank>& ready = progress.ready;
    const auto own = std::ranges::find(living, peers_.self());
    if (std::ranges::all_of(living, [&](Rank rank) { return ready.contains(rank); })) {
      std::erase(living, peers_.self());
      receive({.lane = lane, .all = true, .onward = std::move(living)});
    } else if (own != living.begin()) {
      const std::pair news(*(living.begin() + (own - living.begin() - 1) / kFanIn), ready.size());
      if (std::exchange(progress.passed, news) != news) {
        environment_.send(news.first, ReadyToAbort{lane, {ready.begin(), ready.end()}});
      }
    }
  }
}

Time AbortBarrier::heldUntil() const {
  std::map<std::uint64_t, Time> deadlines;
  for (const auto& [lane, progress] : lanes_) {
    deadlines[progress.report] = std::max(deadlines[progress.report], progress.deadline);
  }
  Time until{};
  for (const auto& [lane, progress] : lanes_) {
    if (!progress.complete && !progress.members.empty()) {
      until = std::max(until, deadlines[progress.report]);
    }
  }
  return until;
}

}  // namespace checked_nccl
