#include "core/matching/lanes.hpp"

#include "core/base/check.hpp"

namespace checked_nccl {

Lane& Lanes::open(Environment& environment, const LaneSpec& spec, Peers& peers,
                  FindingSink& findings) {
  INVARIANT(!open_.contains(spec.id) && !wasClosed(spec.id));
  return open_.try_emplace(spec.id, environment, spec, peers, findings).first->second;
}

void Lanes::close(Id id) {
  constexpr std::size_t kMostKept = 16;
  auto entry = open_.extract(id);
  INVARIANT(!entry.empty());
  Lane& lane = entry.mapped();
  LaneStatus& status =
      recentlyClosed_.emplace_back(lane.status(CallId{id, lane.collectives().next()}, true));
  status.stage = LaneStatus::Stage::Closed;
  status.open.clear();
  status.finishedBy.clear();
  status.unfinishedBy.clear();
  closed_.insert(id);
  if (lane.mailbox().hasStrayRecv() || !lane.mailbox().underWay().empty()) {
    withStrayRecv_.insert(id);
  }
  if (!lane.spec().device.empty()) {
    closedTraces_.push_back(lane.trace());
  }
  if (recentlyClosed_.size() > kMostKept) {
    recentlyClosed_.pop_front();
  }
  if (closedTraces_.size() > kMostKept) {
    closedTraces_.pop_front();
  }
}

Lanes::Early Lanes::takeEarly(Id id) {
  auto entry = early_.extract(id);
  return entry ? std::move(entry.mapped()) : Early{};
}

void Lanes::poll(Time now) {
  for (auto& [id, lane] : open_) {
    lane.poll(now, false);
  }
}

void Lanes::hurry(Time now) {
  for (auto& [id, lane] : open_) {
    lane.hurry(now);
  }
}

std::vector<PendingCall> Lanes::pendingCalls() const {
  std::vector<PendingCall> all;
  for (const auto& [id, lane] : open_) {
    std::ranges::move(lane.pendingCalls(), std::back_inserter(all));
  }
  return all;
}

std::vector<LaneTrace> Lanes::traces() const {
  std::vector<LaneTrace> traces(closedTraces_.begin(), closedTraces_.end());
  for (const auto& [id, lane] : open_) {
    if (!lane.spec().device.empty()) {
      traces.push_back(lane.trace());
    }
  }
  std::ranges::stable_sort(traces, std::greater{}, [](const LaneTrace& trace) {
    return std::pair(trace.name == "default", trace.members.size());
  });
  return traces;
}

}  // namespace checked_nccl
