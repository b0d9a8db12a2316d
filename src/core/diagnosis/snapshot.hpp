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
  Left,         ///< It said farewell, and that is its status.
  Vanished,     ///< Its process ended without a word.
  Frozen,       ///< Its machine takes our messages, but it does not answer.
  Unreachable,  ///< Its machine does not answer either.
};

/// What one round of questions found out about some ranks, the asker among them.
struct Snapshot {
  struct Entry {
    Presence presence = Presence::Unasked;
    StatusPtr status;
    bool steady = false;  ///< It has done nothing since the round before.
  };

  Rank self = 0;
  std::map<Rank, Entry> ranks;
  std::map<Id, const Ranks*> lanes;  ///< The members of every lane in which one of them waits.

  const Ranks& members(Id lane) const;

  Presence presence(Rank rank) const;
  const Status* status(Rank rank) const;
  const LaneStatus* lane(Rank rank, Id lane) const;
  CallPtr call(Rank rank, Id lane, Seq seq) const;

  /// Whether the rank will never make another call in this lane.
  bool departed(Rank rank, Id lane) const;
};

/// A need, with the lane that has it and all that is known of the other ranks.
struct Evidence {
  const Snapshot& snapshot;
  const LaneSpec& lane;
  const PendingCall& pending;
  SitePolicy policy;

  Seq seq() const { return pending.callId.number; }

  /// A finding about this need, with its group and number filled in.
  Finding finding(Kind kind) const;

  /// The members' calls numbered `seq`. Ranks that made one call from one place share a row.
  std::vector<Row> rows(Seq seq, const Ranks& except = {}) const;

  /// Rows that say what these ranks are doing instead of making a call in the lane.
  std::vector<Row> absences(const Ranks& absent) const;
};

/// A conclusion that the evidence supports.
struct Diagnosis {
  Finding finding;
  ReportPtr known;  ///< Replaces `finding` where the cause has a report already.
  /// How long to wait for the other ranks, which can add to the report but cannot undo the fault.
  Time patience{};
  std::vector<Id> groups;  ///< Other groups that fail with the need's own,
  Ranks audience;          ///< and other ranks to tell.
};

}  // namespace checked_nccl
