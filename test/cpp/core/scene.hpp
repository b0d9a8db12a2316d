#pragma once

#include <numeric>

#include "calls.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl::test {

/// Builds the evidence that rank 0 has about its latest call in the group "default". Every rank has
/// answered, stood still since the round before, and made call 0, until a test says otherwise.
class Scene {
 public:
  static constexpr Id kDefault = 1;
  static constexpr Id kOther = 2;  ///< The group "other", with the same members.

  explicit Scene(std::size_t size)
      : spec_{.id = kDefault, .group = kDefault, .name = "default", .members = Ranks(size)} {
    std::iota(spec_.members.begin(), spec_.members.end(), 0);
    snapshot.lanes = {{kDefault, &spec_.members}, {kOther, &spec_.members}};
    for (const Rank rank : spec_.members) {
      statuses_.push_back(std::make_shared<Status>(
          Status{.rank = rank,
                 .lanes = {{.id = kDefault, .group = kDefault, .name = "default", .submitted = 1},
                           {.id = kOther, .group = kOther, .name = "other", .submitted = 1}},
                 .sample = ThreadSample{}}));
      snapshot.ranks[rank] = {Presence::Answered, statuses_.back(), true};
    }
  }
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;

  Status& status(Rank rank) { return *statuses_.at(static_cast<std::size_t>(rank)); }
  LaneStatus& lane(Rank rank, Id id = kDefault) { return status(rank).lanes.at(id - 1); }

  /// Each of the ranks makes this call next. Returns the wait for the last rank's call.
  Wait make(const Ranks& ranks, const Call& call, Id id = kDefault) {
    Wait wait{.call = shared(call)};
    for (const Rank rank : ranks) {
      LaneStatus& own = lane(rank, id);
      if (isP2p(call.op)) {
        wait.callId = {id, own.open.size(), true};
        own.open.push_back({wait.callId.number, rank, wait.call});
      } else {
        wait.callId = {id, own.submitted++};
        own.calls.push_back({wait.callId.number, wait.call});
      }
      if (rank == 0 && id == kDefault) {
        pending = {.callId = wait.callId, .call = wait.call, .peer = call.peer};
      }
    }
    return wait;
  }

  void block(Rank rank, const Call& call, Id id = kDefault) {
    status(rank).waits.push_back(make({rank}, call, id));
  }

  /// The rank's GPU gets a collective that all ranks have agreed on.
  void launch(Rank rank, const Call& call, Id id, std::uint64_t stream) {
    Wait wait = make({rank}, call, id);
    wait.matched = true;
    wait.launch = status(rank).queue.size() + 1;
    wait.stream = stream;
    wait.heldStream = {stream, wait.launch};
    status(rank).queue.push_back(std::move(wait));
  }

  void leave(Rank rank) {
    snapshot.ranks[rank].presence = Presence::Left;
    status(rank).exiting = true;
  }

  /// The rank gives no status.
  void silence(Rank rank, Presence presence) { snapshot.ranks[rank] = {presence}; }

  StuckCall stuck(SitePolicy policy = SitePolicy::Warn) const {
    spec_.policy.sites = policy;
    return {snapshot, spec_, pending};
  }

  LaneSpec& spec() { return spec_; }

  Snapshot snapshot;
  PendingCall pending;

 private:
  mutable LaneSpec spec_;
  std::vector<std::shared_ptr<Status>> statuses_;
};

}  // namespace checked_nccl::test
