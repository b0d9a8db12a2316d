#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "core/base/check.hpp"
#include "core/matching/lane.hpp"

namespace checked_nccl {

/// This rank's lanes: the open ones, what it remembers of closed ones, and what has come for lanes
/// that it has yet to open.
class Lanes {
 public:
  struct Early {
    std::shared_ptr<void> board;
    std::size_t boardBytes = 0;
    std::vector<std::pair<Rank, Message>> messages;
  };

  auto begin() { return open_.begin(); }
  auto end() { return open_.end(); }

  Lane* find(Id id) {
    const auto found = open_.find(id);
    return found == open_.end() ? nullptr : &found->second;
  }

  Lane& open(Environment& environment, const LaneSpec& spec, Peers& peers, FindingSink& findings) {
    INVARIANT(!open_.contains(spec.id) && !wasClosed(spec.id));
    return open_.try_emplace(spec.id, environment, spec, peers, findings).first->second;
  }

  void close(Id id) {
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
    if (lane.matcher().hasStrayRecv() || !lane.matcher().underWay().empty()) {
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

  bool anyOnGpu() const {
    return std::ranges::any_of(open_, [](auto& entry) { return entry.second.spec().onGpu(); });
  }

  bool wasClosed(Id id) const { return closed_.contains(id); }
  bool leftStrayRecv(Id id) const { return withStrayRecv_.contains(id); }
  const std::deque<LaneStatus>& recentlyClosed() const { return recentlyClosed_; }

  /// Where to keep things for a lane that is not open. Null if it has been closed.
  Early* early(Id id) { return wasClosed(id) ? nullptr : &early_[id]; }

  Early takeEarly(Id id) {
    auto entry = early_.extract(id);
    return entry ? std::move(entry.mapped()) : Early{};
  }

  /// Takes in whatever has been submitted on the boards.
  void poll(Time now) {
    for (auto& [id, lane] : open_) {
      lane.poll(now, false);
    }
  }

  /// The same, and asks for the votes that are waiting for a batch.
  void flushVotes(Time now) {
    for (auto& [id, lane] : open_) {
      lane.flushVotes(now);
    }
  }

  std::vector<PendingCall> pendingCalls() const {
    std::vector<PendingCall> all;
    for (const auto& [id, lane] : open_) {
      std::ranges::move(lane.pendingCalls(), std::back_inserter(all));
    }
    return all;
  }

  /// Of the open lanes, and of the last few that were closed.
  std::vector<LaneTrace> traces() const {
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

 private:
  std::map<Id, Lane> open_;
  std::unordered_set<Id> closed_;
  std::unordered_set<Id> withStrayRecv_;  ///< Among those.
  std::deque<LaneStatus> recentlyClosed_;
  std::deque<LaneTrace> closedTraces_;
  std::unordered_map<Id, Early> early_;
};

}  // namespace checked_nccl
