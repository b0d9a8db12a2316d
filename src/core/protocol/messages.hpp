#pragma once

// What ranks tell each other. Merged votes carry the fast path; the rest explains a wait or a
// fault.

#include <string>
#include <variant>
#include <vector>

#include "core/call/vote.hpp"
#include "core/protocol/sample.hpp"
#include "core/protocol/status.hpp"
#include "core/protocol/summary.hpp"

namespace checked_nccl {

/// Merged votes for consecutive calls, on their way up or down the tree of hosts.
struct MergedVotes {
  Id lane = 0;
  Seq first = 0;
  bool down = false;
  std::vector<Vote> votes;
};

/// A member needs the results of the calls below `until`, so their votes must not wait for a batch.
struct Hurry {
  Id lane = 0;
  Seq until = 0;
};

/// A step in getting leave to launch a call that is not agreed. See `Clearance`.
struct GiveWay {
  enum class Stage : std::uint8_t { Request, Question, Answer, Granted, Refused };

  Id lane = 0;
  Seq seq = 0;
  Stage stage = Stage::Request;
  std::optional<Vote> vote;  ///< In an answer: those of the members that have made the call.
  Ranks places;              ///< Where these are in the group, if the call is an all_to_all.
};

/// Announces a send to its receiver.
struct Offer {
  Id lane = 0;
  Seq number = 0;
  CallPtr call;
};

/// Tells a sender that a fitting recv has been made. The sender of a GPU message is also told if
/// there is none yet, and so that any later one will be compared before its launch; or if there is
/// one that it must not meet.
struct Accept {
  enum class Answer : std::uint8_t { Matched, Held, Stop };

  Id lane = 0;
  Seq number = 0;
  Answer answer = Answer::Matched;
};

/// A GPU recv was not predicted, so its sender must not predict the first `sends` with this tag.
/// The answer comes behind any offer that it has made by then.
struct Fence {
  Id lane = 0;
  Seq number = 0;  ///< Of the recv.
  int tag = 0;
  Seq sends = 0;
  bool heard = false;
};

struct Query {
  std::uint64_t round = 0;
  std::vector<CallId> about;
  bool history = false;
  bool threads = false;
  std::string creation;  ///< The name of a group that is being made.
  Ranks vanished;        ///< Ranks whose farewell the asker lacks.
  Ranks onward;          ///< Ranks to pass it on to.
  Ranks route;           ///< Those that it came through before the sender, the asker first.
  bool survey = false;   ///< A person is asking, and no call.
};

struct Reply {
  std::uint64_t round = 0;
  StatusPtr status;
  std::vector<StatusPtr> farewells;
  Ranks route;  ///< Whom it has still to pass through, the asker first.
};

/// Fails groups. It goes first to an arbiter, which passes on only the first that it gets.
struct Verdict {
  ReportPtr report;
  std::vector<Id> groups;
  CallId subject;         ///< Earlier collectives of this lane are sound, and may finish.
  Ranks audience;         ///< Whom the arbiter is to tell; empty once it has.
  Ranks silent;           ///< Those of them that cannot be relied on to pass it on.
  Ranks onward;           ///< Ranks to pass it on to, once the arbiter has.
  bool wholeJob = false;  ///< It fails every group of every rank.
};

/// A member's summary of a collective's values, for the decider. It may have none.
struct SubmitValues {
  Id lane = 0;
  Seq seq = 0;
  SummaryPtr summary;
};

/// The decider has found no fault in the calls that are numbered below `end`.
struct ValuesCleared {
  Id lane = 0;
  Seq end = 0;
};

/// These members of a lane can take an abort: their programs have the error, or nothing on a GPU.
struct ReadyToAbort {
  Id lane = 0;
  bool beyond = false;  ///< So can all members of the other lanes in which they have GPU work.
  Ranks ranks;
  bool all = false;  ///< So can every other that is alive.
  Ranks onward;      ///< Ranks to pass that on to.
};

/// A member needs the lane's inner backend, which connects only if all members take part. This goes
/// to the first member, and from there to the rest.
struct Connect {
  Id lane = 0;
  Ranks onward;  ///< Ranks to pass it on to.
};

/// Asks for leave to print the job's one notice about these ranks. With no ranks, it gives that up.
struct NoticeClaim {
  CallId call;
  Ranks about;
};

struct NoticeGrant {
  CallId call;
  bool granted = false;
};

/// A notice of a stall has been printed, so every rank is to save its trace.
struct Stalled {
  Ranks onward;  ///< Ranks to pass it on to.
};

/// The merged digests of a member and of those below it, on their way to the first member.
struct SampleTally {
  Id lane = 0;
  Id series = 0;
  Tally tally;
};

/// The digests of a moment differ. This goes down the tree that they came up.
struct SampleQuery {
  enum class Stage : std::uint8_t { Marks, Listing, Details };

  Id lane = 0;
  Id series = 0;
  Moment moment;
  Stage stage = Stage::Marks;
  Ranks asked;                      ///< After the first stage, which asks all.
  std::vector<std::uint64_t> keys;  ///< The tensors whose details are wanted.
};

struct SampleReply {
  Id lane = 0;
  Id series = 0;
  Moment moment;
  SampleQuery::Stage stage = SampleQuery::Stage::Marks;
  Rank rank = 0;
  std::vector<SampleMark> marks;
  SamplePtr sample;
};

/// Nothing more will be asked about this moment, or any before it.
struct SamplesSettled {
  Id lane = 0;
  Id series = 0;
  Moment moment;
  ReportPtr report;  ///< For check_replicas to raise.
};

/// For the group's first rank to print, unless it has had one with this key.
struct Warning {
  std::uint64_t key = 0;
  ReportPtr report;
  std::string notice;  ///< In place of a report.
};

struct WarningHeard {
  std::uint64_t key = 0;
};

struct Farewell {
  StatusPtr status;
};

using Message = std::variant<MergedVotes, Offer, Accept, Query, Reply, Verdict, Farewell,
                             SubmitValues, ValuesCleared, ReadyToAbort, Connect, NoticeClaim,
                             NoticeGrant, SampleTally, SampleQuery, SampleReply, SamplesSettled,
                             Warning, WarningHeard, Hurry, GiveWay, Fence, Stalled>;

}  // namespace checked_nccl
