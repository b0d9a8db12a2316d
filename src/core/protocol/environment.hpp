#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/protocol/messages.hpp"

namespace checked_nccl {

/// All that the protocol needs from the world: the runtime in a real job, a simulator in tests.
///
/// A Node calls these in the middle of its own work, so none may block or call the Node back.
class Environment {
 public:
  virtual ~Environment() = default;

  /// Messages to one rank arrive in order, or not at all.
  virtual void send(Rank to, const Message& message) = 0;

  /// Makes a rank on this host call `Node::poll`.
  virtual void wake(Rank rank) = 0;

  /// Returns zeroed memory, and hands it to `Node::attachBoard` on each of `others`.
  virtual std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others) = 0;

  /// Ranks with equal values can share memory.
  virtual std::uint64_t hostOf(Rank rank) = 0;

  /// Whether the rank's machine acknowledges what is sent to it, even if the rank does not answer.
  virtual bool reachable(Rank rank) = 0;

  /// Every rank that the call needs has made a fitting one. For a recv, `sender` says who.
  virtual void matched(const CallId& callId, Rank sender) = 0;

  /// The receiver of a GPU send has its offer, and no recv for it yet.
  virtual void held(const CallId& /*callId*/) {}

  /// The values of a call that was given to `Node::audit` may be used.
  virtual void cleared(const CallId& callId) = 0;

  /// The call is over: by a report, or, where that is null, by the inner backend's own error.
  virtual void ended(const CallId& callId, const ReportPtr& report) = 0;

  /// A lane has failed. `ended` follows for the calls that this dooms.
  virtual void failed(Id lane, const ReportPtr& report) = 0;

  /// A member, perhaps this one, has asked all to connect the lane's inner backend. Comes once.
  virtual void connectBackend(Id /*lane*/) {}

  /// A report has been made or received. `author` says that it was this rank that made it.
  virtual void publish(const ReportPtr& report, bool author) = 0;

  virtual void notice(const std::string& text) = 0;

  /// A recent look at this process's threads, or nothing while one is being taken.
  virtual std::optional<ThreadSample> sampleThreads() = 0;

  /// Adds what only the process knows: `busy`, `waits` that bypass the Node, `queue`, `models`.
  virtual void complete(Status& status) = 0;

  virtual std::uint64_t random() = 0;
};

}  // namespace checked_nccl
