#pragma once

// What ranks tell each other. Tallies carry the fast path; the rest explains a wait or a fault.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/call.hpp"
#include "core/report.hpp"
#include "core/summary.hpp"
#include "core/vote.hpp"

namespace checked_nccl {

/// Names a call of one rank: a collective by its sequence number, a send or recv by a local count.
struct Ticket {
  Id lane = 0;
  Seq number = 0;
  bool transfer = false;

  auto operator<=>(const Ticket&) const = default;
};

struct Numbered {
  Seq seq = 0;
  CallPtr call;
};

/// The first of a run of calls that the ranks agreed on but made from different lines.
struct Parting {
  Numbered at;
  Numbered lastMet;  ///< The call before it; without a call where there was none.
  Seq end = 0;       ///< The first call at which they met again; 0 while they are apart.
};

/// A send or recv that has not found its other half.
struct OpenTransfer {
  Seq number = 0;
  Rank from = 0;  ///< The rank that made the call: this one, or a sender whose offer is held.
  CallPtr call;
};

struct LaneStatus {
  Id id = 0;
  Id group = 0;
  std::string name;
  Seq posted = 0;        ///< Calls numbered below this have been made,
  Seq finished = 0;      ///< and those below this have ended.
  bool closing = false;  ///< The rank will make no further call here.
  Stack closedAt;
  ReportPtr failure;
  Ranks members;  ///< Given where the rank waits in a lane that the asker may not know.
  // Most of the rest is filled in only where a query asks about this lane, and in a farewell.
  std::vector<Numbered> calls;
  std::vector<Parting> partings;
  std::vector<Numbered> warned;
  std::optional<Seq> rejected;  ///< A call that the inner backend refused after agreement.
  std::string rejection;
  Ranks finishedBy;  ///< Members on this host that have finished the call asked about.
  std::vector<OpenTransfer> open;
  bool openCut = false;  ///< `open` is not the whole list.

  CallPtr call(Seq seq) const;
};

/// A thread, or a stream of a GPU, that is blocked until a call ends.
struct Wait {
  std::int64_t thread = 0;
  Ticket ticket;
  CallPtr call;
  bool bounded = false;      ///< It has a time limit of its own, so it ends whatever the peers do.
  bool matched = false;      ///< Every rank that it needs has made its call.
  std::uint64_t launch = 0;  ///< On a GPU: counts the rank's launches. A batch is one launch.
  std::uint64_t stream = 0;  ///< On a GPU: launches with the same one run in turn. 0 if not known.
};

struct ThreadState {
  std::int64_t id = 0;
  bool main = false;
  bool daemon = false;
  bool madeCalls = false;
  Stack stack;
};

struct ThreadSample {
  std::vector<ThreadState> threads;
  bool holdsGil = false;  ///< A thread kept the GIL, so only the main thread's stack is known.
};

/// What a DistributedDataParallel model has done on one rank.
struct ModelState {
  std::string name;
  Id group = 0;
  std::uint64_t forwards = 0;       ///< Forward passes that recorded gradients,
  std::uint64_t unsynced = 0;       ///< those among them made under `no_sync`,
  std::uint64_t steps = 0;          ///< and backward passes that reduced gradients.
  std::uint64_t dropped = 0;        ///< Forward passes outside `no_sync` that no backward followed.
  bool inNoSync = false;            ///< The latest forward pass was under `no_sync`.
  bool evaluating = false;          ///< The latest forward pass recorded no gradients.
  std::vector<std::string> unused;  ///< Parameters that got no gradient.
  std::vector<std::string> twice;   ///< Parameters that were marked ready twice.
};

/// The exception with which a rank is leaving.
struct Raised {
  std::string text;
  Stack stack;
};

/// One rank's account of itself. It also serves as the rank's farewell.
struct Status {
  Rank rank = 0;
  std::uint64_t activity = 0;  ///< Changes whenever the rank makes, ends or waits for a call.
  bool busy = false;           ///< An operation or a callback is running.
  bool exiting = false;
  std::optional<Raised> raised;
  ReportPtr cause;  ///< The last error that it was given, if it has made no call since.
  std::vector<LaneStatus> lanes;
  std::vector<Id> forgotten;  ///< Lanes asked about that it closed too long ago to describe.
  std::vector<Wait> waits;
  std::vector<Wait> queue;  ///< The oldest calls that its GPU has not finished, in launch order.
  CallPtr creation;         ///< Its new_group call for the name asked about.
  std::optional<ThreadSample> sample;
  std::vector<ModelState> models;

  const LaneStatus* lane(Id id) const;
};
using StatusPtr = std::shared_ptr<const Status>;

/// Merged votes for consecutive calls, on their way up or down the tree of hosts.
struct Tally {
  Id lane = 0;
  Seq first = 0;
  bool down = false;
  std::vector<Vote> votes;
};

/// Announces a send to its receiver.
struct Offer {
  Id lane = 0;
  Seq number = 0;
  CallPtr call;
};

/// Tells a sender that a fitting recv has been made. The sender of a GPU message is also told if
/// there is none yet, and so that any later one will be compared before its launch.
struct Accept {
  Id lane = 0;
  Seq number = 0;
  bool onlyHeld = false;
};

struct Query {
  std::uint64_t round = 0;
  std::vector<Ticket> about;
  bool history = false;
  bool threads = false;
  std::string creation;  ///< The name of a group that is being made.
  Ranks vanished;        ///< Ranks whose farewell the asker lacks.
  Ranks onward;          ///< Ranks to pass it on to,
  Ranks route;           ///< and those that it came through before the sender, the asker first.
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
  Ticket subject;  ///< Earlier collectives of this lane are sound, and may finish.
  Ranks audience;  ///< Whom the arbiter is to tell; empty once it has.
  Ranks silent;    ///< Those of them that cannot be relied on to pass it on.
  Ranks onward;    ///< Ranks to pass it on to, once the arbiter has.
};

/// A member's summary of a collective's values, for the judge. Without one, it abstains.
struct Audit {
  Id lane = 0;
  Seq seq = 0;
  SummaryPtr summary;
};

/// The judge has found no fault in the calls that are numbered below `end`.
struct Cleared {
  Id lane = 0;
  Seq end = 0;
};

/// These members of a lane can take an abort: their programs have the error, or nothing on a GPU.
struct Braced {
  Id lane = 0;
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

struct Farewell {
  StatusPtr status;
};

struct FarewellHeard {};

using Message = std::variant<Tally, Offer, Accept, Query, Reply, Verdict, Farewell, FarewellHeard,
                             Audit, Cleared, Braced, Connect>;

}  // namespace checked_nccl
