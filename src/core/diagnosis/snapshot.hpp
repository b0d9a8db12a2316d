#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/base/ranks.hpp"
#include "core/call/vote.hpp"
#include "core/protocol/status.hpp"

namespace checked_nccl {

enum class Presence : std::uint8_t {
  Unasked,
  Answered,
  Left,         ///< The rank sent its final status, which serves as its status.
  Died,         ///< The rank's process ended without a word.
  Frozen,       ///< The rank's machine takes our messages, but the rank does not answer.
  Unreachable,  ///< The rank's machine does not answer either.
};

/// What one round of questions found out about some ranks, the asker among them.
struct Snapshot {
  struct Entry {
    Presence presence = Presence::Unasked;
    StatusPtr status;
    bool steady = false;    ///< The rank has done nothing since the round before.
    bool hostLost = false;  ///< The rank has died with its host, or with the way to that.
  };

  Rank self = 0;
  std::map<Rank, Entry> ranks;
  std::map<Id, const Ranks*> lanes;  ///< The members of every lane in which a rank waits.

  const Ranks& members(Id lane) const;

  Presence presence(Rank rank) const;
  bool hostLost(Rank rank) const { return ranks.contains(rank) && ranks.at(rank).hostLost; }
  bool silent(Rank rank) const {
    return presence(rank) == Presence::Frozen || presence(rank) == Presence::Unreachable;
  }
  const Status* status(Rank rank) const;
  const LaneStatus* lane(Rank rank, Id lane) const;
  CallPtr call(Rank rank, Id lane, Seq seq) const;

  /// `call 3 of group "default"`, or only the group for a send or recv.
  std::string nameOf(Rank rank, const CallId& id) const;

  /// The thread whose whereabouts explain a rank's lateness. Null if it waits in a call.
  const ThreadState* leadThread(Rank rank) const;

  /// Whether the rank will never make another call in this lane.
  bool departed(Rank rank, Id lane) const;
};

/// What a rank is doing instead of making a call in the lane. It names no ranks.
Row absenceRow(const Snapshot& snapshot, Rank rank, Id lane);

/// A pending call, with its lane and all that is known of the other ranks.
struct StuckCall {
  const Snapshot& snapshot;
  const LaneSpec& lane;
  const PendingCall& pending;

  Seq seq() const { return pending.callId.number; }

  /// A finding about the pending call, with its group and number filled in.
  Finding finding(Kind kind) const;

  /// The members' calls numbered `seq`. Ranks that made one call from one place share a row.
  std::vector<Row> rows(Seq seq, const Ranks& except = {}) const;

  /// Those of the pending call, which for a send or recv is the asker's alone.
  std::vector<Row> callRows(const Ranks& except = {}) const;

  /// Rows that say what these ranks are doing instead of making a call in the lane.
  std::vector<Row> absences(const Ranks& absent) const;
};

/// A conclusion that the evidence supports.
struct Diagnosis {
  Finding finding;
  ReportPtr known;  ///< Replaces `finding` where the cause has a report already.
  /// How long to wait for the other ranks, which can add to the report but cannot undo the fault.
  Time maxWait{};
  std::vector<Id> groups;  ///< Other groups that fail with the pending call's group.
  Ranks audience;          ///< Ranks to tell besides that group's members.
};

}  // namespace checked_nccl
