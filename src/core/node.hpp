#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/failure/abort_barrier.hpp"
#include "core/failure/inquiry.hpp"
#include "core/matching/lane.hpp"

namespace checked_nccl {

struct NodeOptions {
  SitePolicy sites = SitePolicy::Warn;
  Time stall = std::chrono::seconds(30);
};

struct Departure {
  Time at{};
  StatusPtr farewell;
};

/// One rank's whole part in the protocol, as a state machine with no threads, sockets or clock.
///
/// Not thread-safe: its owner serialises all calls.
class Node {
 public:
  /// How often the owner should call `tick`.
  static constexpr Time kTick = std::chrono::milliseconds(50);

  /// The longest that it should wait for `farewellHeard`.
  static constexpr Time kFarewellLimit = std::chrono::milliseconds(500);

  Node(Environment& environment, Rank self, NodeOptions options)
      : environment_(environment), self_(self), options_(options), inquiry_(*this, environment) {}

  Rank self() const { return self_; }
  const NodeOptions& options() const { return options_; }

  // The program's side.

  /// Makes a rank known as one that can be sent messages, also after it has left and come back.
  void meet(Rank rank);
  void noteCreation(const std::string& name, CallPtr call);
  Lane& open(const LaneSpec& spec, Time now);
  Lane* find(Id lane);

  /// The number that `post` will give this call.
  static CallId nextCallId(Lane& lane, const Call& call);

  /// Returns false for a transfer that is invalid or does not fit its message. A report follows.
  bool post(Lane& lane, CallPtr call, Time now, std::optional<Time> timeout = std::nullopt);
  void finish(const CallId& callId, Time now);

  /// The inner backend has ended an audited call. `Environment::cleared` or a report follows.
  void audit(const CallId& callId, SummaryPtr summary, Time now);

  /// Brings about `Environment::connectBackend` on every member.
  void askToConnect(Lane& lane);

  /// Returns a handle for `endWait`.
  std::uint64_t beginWait(std::int64_t thread, const CallId& callId, bool bounded, Time now);
  void endWait(std::uint64_t handle);
  std::optional<Wait> describeWait(std::int64_t thread, const CallId& callId);

  /// The program has been given this error. If it now leaves, that is why.
  void noteDelivered(const ReportPtr& report) { cause_ = report; }
  void noteRaised(std::optional<Raised> raised) { raised_ = std::move(raised); }
  bool leavesInError() const { return raised_.has_value(); }
  void noteExiting() { exiting_ = true; }
  void close(Id lane);

  /// Fails a sound lane from `callId` on, since that call's input depends on one that has failed.
  void failBehind(const Lane& lane, const CallId& callId, const ReportPtr& report, Time now);

  /// See `AbortBarrier::answer`. The roll call goes on after the lane has closed.
  void markReadyToAbort(const Lane& lane, Time patience);
  Time abortsHeldUntil() const;

  /// Of the open lanes, and of the last few that were closed.
  std::vector<LaneTrace> traces() const;

  /// Tells the other ranks that this one is going, and waits for `farewellHeard`.
  void sayFarewell();
  bool farewellHeard() const { return unheard_.empty(); }

  // The world's side.

  void receive(Rank from, const Message& message, Time now);
  void attachBoard(Id lane, std::shared_ptr<void> memory, std::size_t bytes, Time now);
  void peerGone(Rank rank, Time now);

  /// Takes in whatever has been posted on the boards.
  void poll(Time now);
  void tick(Time now);

  // The inquiry's side.

  std::uint64_t activity() const { return activity_; }
  std::vector<PendingCall> needs() const;
  StatusPtr status(const Query& query);
  const Departure* departure(Rank rank) const;
  bool anyDeparture() const { return !departures_.empty(); }
  bool knows(Rank rank) const;
  Ranks knownRanks() const;
  void propose(Verdict verdict, Rank arbiter, Time now);

  /// Ends a call without a report.
  void release(const CallId& callId, Time now);

 private:
  struct EarlyBoard {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };
  struct Proposal {
    Verdict verdict;
    Time deadline;
  };
  struct Waiter {
    std::uint64_t handle;
    std::int64_t thread;
    CallId callId;
    bool bounded;
  };

  /// The lane that a message is for. One that comes before its lane is kept until that opens.
  Lane* addressee(Id lane, Rank from, const Message& message);
  void handle(Rank from, const MergedVotes& merged, Time now);
  void handle(Rank from, const Offer& offer, Time now);
  void handle(Rank from, const Accept& accept, Time now);
  void handle(Rank from, const Query& query, Time now);
  void handle(Rank from, const Reply& reply, Time now);
  void handle(Rank from, const Verdict& verdict, Time now);
  void handle(Rank from, const Farewell& farewell, Time now);
  void handle(Rank from, const FarewellHeard& heard, Time now);
  void handle(Rank from, const SubmitValues& audit, Time now);
  void handle(Rank from, const ValuesCleared& cleared, Time now);
  void handle(Rank from, const ReadyToAbort& ready, Time now);
  void handle(Rank from, const Connect& connect, Time now);
  AbortBarrier& abortBarrier(Id lane);
  void advanceAbortBarriers(Time now);
  void judge(Lane& lane, Time now);

  /// Reports a fault that this rank has found with no inquiry.
  void reportAlone(Lane& lane, const CallId& callId, Finding finding, Time now);
  void reportTransferMismatch(Lane& lane, const TransferMismatch& mismatch, Time now);
  void arbitrate(Verdict verdict, Time now);
  void apply(const Verdict& verdict, Time now);
  void abandonStuckCalls(Lane& lane, Time now);

  Environment& environment_;
  Rank self_;
  NodeOptions options_;
  Inquiry inquiry_;
  std::vector<bool> known_;        ///< By rank.
  std::set<Rank> correspondents_;  ///< Ranks that have asked or offered us something.
  std::map<Id, Lane> lanes_;
  std::deque<LaneStatus> recentlyClosed_;
  std::deque<LaneTrace> closedTraces_;
  std::unordered_set<Id> closed_;
  std::unordered_map<Id, std::vector<std::pair<Rank, Message>>> earlyMessages_;
  std::unordered_map<Id, EarlyBoard> earlyBoards_;
  std::deque<std::pair<std::string, CallPtr>> creations_;
  std::vector<Waiter> waiters_;
  std::map<Rank, Departure> departures_;
  std::map<Id, ReportPtr> failedGroups_;
  std::map<Id, AbortBarrier> abortBarriers_;
  std::set<std::uint64_t> authored_;
  std::vector<Proposal> proposals_;
  std::set<Rank> unheard_;
  std::uint64_t activity_ = 0;
  ReportPtr cause_;
  std::optional<Raised> raised_;
  bool exiting_ = false;
};

}  // namespace checked_nccl
