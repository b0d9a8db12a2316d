#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/matching/agreement.hpp"
#include "core/matching/mailbox.hpp"
#include "core/matching/site_log.hpp"
#include "core/matching/value_checker.hpp"
#include "core/report/trace.hpp"

namespace checked_nccl {

/// One rank's state for one lane: its calls, from the moment that they are made until they end.
class Lane {
 public:
  Lane(Environment& environment, LaneSpec spec, Rank self, SitePolicy policy);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  const LaneSpec& spec() const { return spec_; }
  Agreement& agreement() { return agreement_; }
  Mailbox& mailbox() { return mailbox_; }
  ValueChecker& valueChecker() { return valueChecker_; }
  std::size_t index() const { return index_; }

  /// The ranks to connect to ahead of any message, so that their deaths are noticed at once.
  Ranks watched() const;

  void setTimeout(Time timeout) { spec_.timeout = timeout; }

  /// Adds to the timeout of the calls that are made from now until one of them has ended.
  void extendTimeout(Time extra);

  Seq nextSeq() const { return first_ + entries_.size(); }

  /// Numbers a collective and votes on it. A `timeout` replaces the lane's for this call.
  void post(CallPtr call, Time now, std::optional<Time> timeout);

  std::optional<TransferMismatch> postTransfer(CallPtr call, Time now);

  /// Takes in the results that are ready. With `listen`, arranges to be rung for those of all
  /// the calls made so far.
  void poll(Time now, bool listen);

  /// Whether a peer's vote, or the call itself, is already known to rule it out.
  bool ruledOut(Seq seq) const;

  /// The inner backend has ended the call, or there is no more reason to follow it.
  void finish(const CallId& callId, Time now);

  /// The inner backend failed the call. Its error is held back while the cause is looked for.
  void markBroken(const CallId& callId, Time now, const std::string& rejection);

  /// A transfer is needed only while a thread waits for it.
  void markWaited(Seq number, std::optional<Time> since);

  /// Ends every call with `report`, except for collectives numbered below `keep`.
  void fail(const ReportPtr& report, Seq keep, Time now);
  const ReportPtr& failure() const { return failure_; }
  Time failedAt() const { return failedAt_; }

  /// When the first of the calls that were open at the failure reaches its whole timeout.
  Time firstExpiry() const { return firstExpiry_; }

  /// Whether a call has been agreed at which every member's ballot was `GpuChoice::Chosen`.
  bool allChoseGpu() const { return allChoseGpu_; }

  /// Notes that a member needs the inner backend connected. Returns whether that is news.
  bool noteConnectRequest() { return !std::exchange(connectRequested_, true); }

  void beginClose(Stack at, Time now);
  bool closing() const { return closingSince_.has_value(); }

  /// A call that should end before the lane closes; with `startedOnly`, one that is running.
  std::optional<CallId> firstUnfinished(bool startedOnly) const;
  bool owesWarnings() const { return !warnings_.empty(); }
  void dropWarning(Seq seq);

  std::vector<PendingCall> needs() const;
  bool running() const;
  CallPtr call(const CallId& callId) const;
  bool isMatched(const CallId& callId) const;

  /// Whether a transfer may be launched without the risk of meeting one that does not fit, unseen.
  bool isOfferSeen(const CallId& callId) const;

  /// Whether the call has been finished, or ended by a failure.
  bool isOver(const CallId& callId) const;

  /// With `about`, adds the details of that call; with `history`, also those of the calls before.
  LaneStatus status(std::optional<CallId> about, bool history) const;
  LaneTrace trace() const;

 private:
  struct Entry {
    CallPtr call;
    Vote vote;
    Time posted;
    std::optional<Time> timeout;
    bool finished = false;
    bool apart = false;
    Time agreed{};
    Time ended{};
  };

  const Entry& entry(Seq seq) const { return entries_[seq - first_]; }
  void decide(const Vote& result, Time now);
  void noteWait(const Entry& entry, const Vote& result, Time now);
  void noteValueCheck(Seq seq, const Vote& result);
  void retire();
  PendingCall pending(Seq seq) const;

  Environment& environment_;
  LaneSpec spec_;
  std::size_t index_;
  SitePolicy policy_;
  // first_ <= finished_, agreed_ <= nextSeq(). Entries before both are recent history.
  Seq first_;
  Seq finished_;
  Seq agreed_;
  Seq wanted_ = 0;  ///< Someone is waiting for the results of the calls below this.
  RingBuffer<Entry> entries_;
  std::size_t parts_ = 0;   ///< The all_to_all parts that they describe, which grow with the group.
  bool votedDown_ = false;  ///< Call `agreed_` was voted down.
  Time lastProgress_{};
  Time lastAgreed_{};
  std::array<std::pair<CallPtr, Vote>, 13> votes_;  ///< Of recent calls, by their addresses.
  Time extension_{};
  Seq firstExtended_ = 0;  ///< The end of this collective or a later one ends the extension,
  Seq firstExtendedTransfer_ = 0;  ///< and so does that of this transfer or a later one.
  bool allChoseGpu_ = false;
  bool connectRequested_ = false;
  Agreement agreement_;
  Mailbox mailbox_;
  ValueChecker valueChecker_;
  bool valueChecksDiffered_ = false;
  SiteLog siteLog_;
  Traffic traffic_;
  RingBuffer<TracedCall> pastTransfers_;
  std::vector<PendingCall> warnings_;
  std::map<CallId, Time> broken_;
  std::map<Seq, Time> waitedTransfers_;
  std::optional<Seq> rejected_;
  std::string rejection_;
  ReportPtr failure_;
  Time failedAt_{};
  Time firstExpiry_{};
  std::optional<Time> closingSince_;
  Stack closedAt_;
};

}  // namespace checked_nccl
