#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "core/base/check.hpp"
#include "core/base/containers.hpp"
#include "core/call/call.hpp"
#include "core/matching/agreement.hpp"
#include "core/matching/prediction/predictor.hpp"
#include "core/report/trace.hpp"

namespace checked_nccl {

/// One rank's collectives in one lane: their numbers, their votes, and how far each has got.
class Collectives {
 public:
  struct Entry {
    StepCall call;
    std::uint64_t digest;  ///< For the predictor.
    Time submitted;
    std::optional<Time> timeout;  ///< In place of the lane's.
    bool predicted = false;
    bool abandoned = false;
    bool finished = false;
    bool broken = false;  ///< The inner backend failed it.
    bool apart = false;   ///< The ranks made it from different lines.
    Time agreedAt{};
    Time finishedAt{};
  };

  Collectives(Environment& environment, const LaneSpec& spec, Rank self);

  Agreement& agreement() { return agreement_; }
  const Agreement& agreement() const { return agreement_; }
  std::size_t index() const { return index_; }
  SitePolicy policy() const { return policy_; }

  // The first call that is still kept, not finished, not agreed, and not made. Only a
  // predicted call can be finished before it is agreed.
  Seq oldest() const { return oldest_; }
  Seq finished() const { return finished_; }
  Seq agreed() const { return agreed_; }
  Seq next() const { return oldest_ + entries_.size(); }

  bool keeps(Seq seq) const { return seq >= oldest_ && seq < next(); }
  [[gnu::hot]] const Entry& at(Seq seq) const {
    INVARIANT(keeps(seq));
    return entries_[seq - oldest_];
  }
  Vote voteAt(Seq seq) const { return voteFor(*at(seq).call, index_); }

  /// Returns whether the call is predicted.
  bool submit(const StepCall& call, Time now, std::optional<Time> timeout);

  /// If this call is yet to be made, it will not be predicted.
  void predictionStop(Seq seq);

  /// Asks to be woken for the results of the calls made so far that were not predicted.
  void listen() { wanted_ = std::max(wanted_, unpredictedEnd_); }

  /// Asks for the results of all the calls made so far, which may be waiting for a batch.
  void flushVotes();

  /// Hurries if the calls have come to a stop, or a vote has waited long.
  void tick(Time now);

  /// The call that shows best why the agreement has stopped, if there is any to wait for.
  std::optional<Seq> unagreed() const;

  /// Stops waiting for the results of calls that have finished, as a member has taken votes along.
  void stopWaitingFor() { stoppedWaitingAt_ = agreed_; }
  bool stoppedWaitingFor() const { return stoppedWaitingAt_ == agreed_; }

  /// If every member has voted on call `agreed()` and approves, counts it and returns their votes.
  std::optional<Vote> agreeOnNext(Time now);

  /// Whether the call itself, or the votes seen so far, show that it must not run.
  bool rejected(Seq seq) const;

  void finish(Seq seq, Time now);
  void markBroken(Seq seq);

  /// Gives a call up. `finished()` does not pass it, since peers read that as "ran to its end".
  void abandon(Seq seq);

  PendingCall pending(const LaneSpec& spec, Seq seq) const;
  std::vector<TracedCall> trace() const;

 private:
  /// What follows from a call alone. It holds the call, so that no other gets its address.
  struct Digests {
    CallPtr call;
    Vote vote;
    std::uint64_t digest = 0;  ///< 0 if the votes on it must not wait for a batch.
  };

  [[gnu::noinline]] const Digests& addDigests(const CallPtr& call);
  void noteUnpredicted(Seq seq);
  void retire();

  const std::size_t index_;
  const SitePolicy policy_;
  const bool trustsAll_;
  Seq oldest_;
  Seq finished_;
  Seq agreed_;
  Seq wanted_ = 0;  ///< A thread is waiting for the results of the calls below this.
  Seq unpredictedEnd_ = 0;
  Seq misses_ = 0;  ///< The latest calls in a row that were not predicted.
  std::optional<Seq> stoppedWaitingAt_;
  RingBuffer<Entry> entries_;
  std::size_t parts_ = 0;       ///< The all_to_all parts in `entries_`, which grow with the group.
  bool rejectedByAll_ = false;  ///< Call `agreed_` was, so no later one is looked at.
  Time lastProgress_{};
  BoundedCache<boost::unordered_flat_map<const Call*, Digests>, kMostCachedWeight> recent_;
  std::optional<Predictor> predictor_;
  Agreement agreement_;
};

/// How many calls before a fault a report can show.
inline constexpr Seq kHistory = 8;

/// The time that is left from `since` for a GPU call whose own clock began at `submitted`.
Time aheadOfWatchdog(Time timeout, Time submitted, Time since);

}  // namespace checked_nccl
