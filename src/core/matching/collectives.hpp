#pragma once

#include "core/matching/agreement.hpp"
#include "core/report/trace.hpp"

namespace checked_nccl {

/// One rank's collectives in one lane: their numbers, their votes, and how far each has got.
class Collectives {
 public:
  struct Entry {
    CallPtr call;
    Vote vote;
    Time posted;
    std::optional<Time> timeout;  ///< In place of the lane's.
    bool finished = false;
    bool broken = false;  ///< The inner backend failed it.
    bool apart = false;   ///< The ranks made it from different lines.
    Time agreedAt{};
    Time finishedAt{};
  };

  Collectives(Environment& environment, const LaneSpec& spec, Rank self, SitePolicy policy);

  Agreement& agreement() { return agreement_; }
  const Agreement& agreement() const { return agreement_; }
  std::size_t index() const { return index_; }
  SitePolicy policy() const { return policy_; }

  // The first call that is still kept, not finished, not agreed, and not made.
  Seq oldest() const { return oldest_; }
  Seq finished() const { return finished_; }
  Seq agreed() const { return agreed_; }
  Seq next() const { return oldest_ + entries_.size(); }

  bool keeps(Seq seq) const { return seq >= oldest_ && seq < next(); }
  const Entry& at(Seq seq) const;

  void post(CallPtr call, Time now, std::optional<Time> timeout);

  /// Asks to be woken for the results of all the calls made so far.
  void listen() { wanted_ = next(); }

  /// If every member has voted on call `agreed()` and approves, counts it and returns their votes.
  std::optional<Vote> agreeOnNext(Time now);

  /// Whether the call itself, or the votes seen so far, show that it must not run.
  bool ruledOut(Seq seq) const;

  void finish(Seq seq, Time now);
  void markBroken(Seq seq);

  /// Gives a call up. `finished()` does not pass it, since peers read that as "ran to its end".
  void abandon(Seq seq) { entries_[seq - oldest_].finished = true; }

  PendingCall pending(const LaneSpec& spec, Seq seq) const;
  std::vector<TracedCall> trace() const;

 private:
  void retire();

  const std::size_t index_;
  const SitePolicy policy_;
  Seq oldest_;
  Seq finished_;
  Seq agreed_;
  Seq wanted_ = 0;  ///< A thread is waiting for the results of the calls below this.
  RingBuffer<Entry> entries_;
  std::size_t parts_ = 0;   ///< The all_to_all parts in `entries_`, which grow with the group.
  bool votedDown_ = false;  ///< Call `agreed_` was, so no later one is looked at.
  Time lastProgress_{};
  std::array<std::pair<CallPtr, Vote>, 13> votes_;  ///< Of recent calls, by their addresses.
  Agreement agreement_;
};

/// How many calls before a fault a report can show.
inline constexpr Seq kHistory = 8;

/// The time that is left from `since` for a GPU call whose own clock began at `posted`.
Time aheadOfWatchdog(Time timeout, Time posted, Time since);

}  // namespace checked_nccl
