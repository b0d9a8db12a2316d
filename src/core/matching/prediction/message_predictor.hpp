#pragma once

#include <map>
#include <tuple>

#include "core/call/call.hpp"
#include "core/matching/prediction/routine.hpp"

namespace checked_nccl {

/// Says which of a lane's GPU sends and recvs may be launched without a word with the other end.
///
/// The two ends of a series of messages see the same sizes in the same order, so they expect the
/// same earlier message. If both repeat their part in it, they fit as they did then.
class MessagePredictor {
 public:
  static constexpr std::size_t kLongestRoutine = 256;

  /// Takes this rank's next send or recv, and returns whether it is predicted.
  bool predicts(const Call& call);

  /// How many of its sender's messages must not be predicted, for this recv to be launched.
  Seq fenceFor(const Call& recv) { return seriesOf(Op::Recv, recv.peer, recv.tag).made; }

  /// The first `count` sends to this rank will not be predicted, unless they have been.
  void fence(Rank receiver, int tag, Seq count);

  /// The recv has ended unpaired, so that the two ends no longer count alike.
  void noteDropped(const Call& recv);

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
