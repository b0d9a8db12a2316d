#pragma once

#include <memory>
#include <optional>

#include "core/protocol/messages.hpp"

namespace checked_nccl {

/// What the protocol has decided about a call, about the lane that `call` names, or about the job.
struct Event {
  enum class Type : std::uint8_t {
    Matched,       ///< Every rank that the call needs has made a fitting one.
    Progress,      ///< The lane's board has come, a sample is settled, or an offer is taken.
    ValuesPassed,  ///< The values of a call that was given to `Node::checkValues` may be used.
    Compared,      ///< A check_replicas is over. `report` is null unless the replicas differ.
    Ended,         ///< By `report`, or where that is null, by the inner backend's own error.
    LaneFailed,    ///< `Ended` follows for the calls that cannot finish.
    Reported,      ///< Another rank has made `report`.
    Found,         ///< This rank has, or is the one to print it.
    Repeated,      ///< This rank has found again what `report` says.
    Stalled,       ///< Some rank has printed a notice of that.
    Connect,       ///< A member has asked all to connect the inner backend. Comes once.
  };

  Type type;
  CallId call;
  ReportPtr report;
};

/// The `Announcer`, as a lane sees it.
class FindingSink {
 public:
  virtual ~FindingSink() = default;

  /// For a finding that fails no group. Null if it is suppressed, or is a repeat that nobody
  /// raises.
  virtual ReportPtr announce(Finding finding) = 0;
};

/// All that the protocol needs from the world.
///
/// A Node calls these in the middle of its own work, so none may block or change the Node.
class Environment {
 public:
  virtual ~Environment() = default;

  /// Messages to one rank arrive in order. A loss ends in `Node::failInternally`.
  virtual void send(Rank to, const Message& message) = 0;

  /// Makes a rank on this host call `Node::poll`.
  virtual void wake(Rank rank) = 0;

  /// Returns zeroed memory, and hands it to `Node::attachBoard` on each of `others`.
  virtual std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others) = 0;

  /// Ranks with equal values can share memory.
  virtual std::uint64_t hostOf(Rank rank) = 0;

  /// Whether the rank's machine acknowledges what is sent to it, even if the rank does not answer.
  virtual bool reachable(Rank rank) = 0;

  virtual void notify(Event event) = 0;

  /// Adds the time and the processes to a finding, and makes it a report. Null for a warning that
  /// the user has suppressed.
  virtual ReportPtr publish(Finding finding) = 0;

  /// A recent look at this process's threads, or nothing while one is being taken.
  virtual std::optional<ThreadSample> sampleThreads() = 0;

  /// Adds what only the process knows: the time, waits on futures, and the GPU's queue.
  virtual void complete(Status& status) = 0;
};

}  // namespace checked_nccl
