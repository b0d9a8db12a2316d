#pragma once

#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "core/base/hash.hpp"
#include "core/call/call.hpp"
#include "core/call/vote.hpp"
#include "core/matching/prediction/routine.hpp"

namespace checked_nccl {

/// Says which of a lane's collectives may be launched before the ranks have agreed on them.
///
/// All members feed their routines the same common digests, so they expect the same earlier call.
/// Those that repeat their own part in it fit each other, as they did then.
class Predictor {
 public:
  static constexpr std::size_t kLongestRoutine = 8192;

  Predictor(SitePolicy policy, Seq first) : policy_(policy), learnt_(first) {}

  /// All that can stop the call. 0 for one that always waits for the peers.
  std::uint64_t digestOf(const Call& call, const Vote& vote) const {
    const bool needsAgreement = call.op == Op::Barrier || call.op == Op::MonitoredBarrier ||
                                call.op == Op::CheckReplicas || info(call.op).makesGroup ||
                                call.valueCheck;
    return needsAgreement || vote.has(Vote::Invalid) || vote.has(Vote::Unchecked) ? 0
                                                                                  : digestOf(vote);
  }

  /// Takes this rank's next call, and returns whether it is predicted.
  [[gnu::hot]] bool predicts(Seq seq, std::uint64_t digest) {
    const bool fenced = !fenced_.empty() && fenced_.erase(seq) != 0;
    if (fenced || seq != learnt_ || !routine_.expects(digest)) {
      return false;
    }
    routine_.repeat(digest);
    ++learnt_;
    return true;
  }

  /// Takes each agreed call in turn, with this rank's digest of it.
  void noteAgreed(Seq seq, const Vote& result, std::uint64_t digest) {
    if (seq != learnt_) {
      return;
    }
    ++learnt_;
    // An unchecked call was let through without fitting, so to repeat it proves nothing.
    const std::uint64_t own = result.has(Vote::Unchecked) ? 0 : digest;
    // A member that has predicted the call has gone on without this result.
    result.has(Vote::Predicted) ? routine_.repeat(own) : routine_.add(digestOf(result), own);
  }

  /// This call, which is yet to be made, will not be predicted.
  void fence(Seq seq) { fenced_.insert(seq); }

 private:
  std::uint64_t digestOf(const Vote& vote) const {
    Hasher hasher;
    hasher.add(vote.family).add(vote.fields).add(vote.shapes).add(vote.label).add(vote.balance);
    if (policy_ == SitePolicy::Error) {
      hasher.add(vote.has(Vote::AnySite)).add(vote.stack);
      std::ranges::for_each(vote.site, [&](auto frame) { hasher.add(frame); });
      std::ranges::for_each(vote.names, [&](auto name) { hasher.add(name); });
    }
    return hasher.finish();
  }

  SitePolicy policy_;
  Routine routine_{kLongestRoutine};
  Seq learnt_;  ///< The routine has the calls below this, and can speak only of the next.
  std::set<Seq> fenced_;
};

/// Says which of a lane's GPU sends and recvs may be launched without a word with the other end.
///
/// The two ends of a series of messages see the same sizes in the same order, so they expect the
/// same earlier message. If both repeat their part in it, they fit as they did then.
class MessagePredictor {
 public:
  static constexpr std::size_t kLongestRoutine = 256;

  /// Takes this rank's next send or recv, and returns whether it is predicted.
  bool predicts(const Call& call) {
    const Vote vote = voteFor(call, 0);
    const std::uint64_t own = call.marks.unchecked ? 0 : hashOf(vote.fields, vote.shapes);
    Series& series = seriesOf(call.op, call.peer, call.tag);
    const bool predicted = series.made++ >= series.fenced && series.routine.expects(own);
    series.routine.add(call.bytes, own);
    return predicted;
  }

  /// How many of its sender's messages must not be predicted, for this recv to be launched.
  Seq fenceFor(const Call& recv) { return seriesOf(Op::Recv, recv.peer, recv.tag).made; }

  /// The first `count` sends to this rank will not be predicted, unless they have been.
  void fence(Rank receiver, int tag, Seq count) {
    Seq& fenced = seriesOf(Op::Send, receiver, tag).fenced;
    fenced = std::max(fenced, count);
  }

  /// The recv has ended unpaired, so that the two ends no longer count alike.
  void noteDropped(const Call& recv) {
    constexpr Seq kNever = std::numeric_limits<Seq>::max();
    Series& series = seriesOf(Op::Recv, recv.peer, recv.tag);
    series.made = kNever / 2;  // Its next fence then covers all the sends to come.
    series.fenced = kNever;
  }

 private:
  struct Series {
    Routine routine{kLongestRoutine};
    Seq made = 0;
    Seq fenced = 0;
  };

  Series& seriesOf(Op op, Rank peer, int tag) { return series_[{op, peer, tag}]; }

  std::map<std::tuple<Op, Rank, int>, Series> series_;
};

}  // namespace checked_nccl
