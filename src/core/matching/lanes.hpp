#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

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

  Lane& open(Environment& environment, const LaneSpec& spec, Peers& peers, FindingSink& findings);
  void close(Id id);
  bool wasClosed(Id id) const { return closed_.contains(id); }
  bool leftStrayRecv(Id id) const { return withStrayRecv_.contains(id); }
  const std::deque<LaneStatus>& recentlyClosed() const { return recentlyClosed_; }

  /// Where to keep things for a lane that is not open. Null if it has been closed.
  Early* early(Id id) { return wasClosed(id) ? nullptr : &early_[id]; }
  Early takeEarly(Id id);

  /// Takes in whatever has been posted on the boards.
  void poll(Time now);

  /// The same, and asks for the votes that are waiting for a batch.
  void hurry(Time now);
  std::vector<PendingCall> pendingCalls() const;

  /// Of the open lanes, and of the last few that were closed.
  std::vector<LaneTrace> traces() const;

 private:
  std::map<Id, Lane> open_;
  std::unordered_set<Id> closed_;
  std::unordered_set<Id> withStrayRecv_;  ///< Among those.
  std::deque<LaneStatus> recentlyClosed_;
  std::deque<LaneTrace> closedTraces_;
  std::unordered_map<Id, Early> early_;
};

}  // namespace checked_nccl
