#include "core/matching/prediction/message_predictor.hpp"

#include <limits>

#include "core/base/hash.hpp"
#include "core/call/vote.hpp"

namespace checked_nccl {

bool MessagePredictor::predicts(const Call& call) {
  const Vote vote = voteFor(call, 0);
  const std::uint64_t own = call.marks.unchecked ? 0 : hashOf(vote.fields, vote.shapes);
  Series& series = seriesOf(call.op, call.peer, call.tag);
  const bool predicted = series.made++ >= series.fenced && series.routine.expects(own);
  series.routine.add(call.bytes, own);
  return predicted;
}

void MessagePredictor::fence(Rank receiver, int tag, Seq count) {
  Seq& fenced = seriesOf(Op::Send, receiver, tag).fenced;
  fenced = std::max(fenced, count);
}

void MessagePredictor::noteDropped(const Call& recv) {
  constexpr Seq kNever = std::numeric_limits<Seq>::max();
  Series& series = seriesOf(Op::Recv, recv.peer, recv.tag);
  series.made = kNever / 2;  // Its next fence then covers all the sends to come.
  series.fenced = kNever;
}

}  // namespace checked_nccl
