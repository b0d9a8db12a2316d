#pragma once

#include <algorithm>
#include <utility>

#include "core/matching/collectives.hpp"
#include "core/matching/p2p_matcher.hpp"

namespace checked_nccl {

/// Keeps a lane's totals and its finished sends and recvs, for `stats` and traces. No decision uses
/// them.
class LaneRecorder {
 public:
  void count(const Call& call, bool predicted) {
    traffic_.count(call);
    traffic_.predicted += predicted ? 1 : 0;
  }

  /// `last` is the member that the others were waiting for, or kAnyRank.
  void noteAgreed(Time submitted, Rank last, Rank self, Time now) {
    // Calls that were open together have waited together, so that time counts once.
    const Time waited = now - std::max(submitted, std::exchange(lastAgreed_, now));
    if (last == self) {
      ++traffic_.arrivedLast;
    } else if (last != kAnyRank) {
      traffic_.waitedFor[last] += waited;
    }
  }

  void noteFinished(const P2pMatcher::P2p& p2p, std::optional<Time> at) {
    if (p2p.matched && p2p.matchedAt > p2p.submitted) {
      traffic_.waitedFor[p2p.peer] += p2p.matchedAt - p2p.submitted;
    }
    if (pastP2ps_.size() == kTraceLength) {
      pastP2ps_.pop_front();
    }
    pastP2ps_.push(traced(p2p));
    pastP2ps_.back().ended = at;
  }

  /// Null before the first.
  const TracedCall* lastP2p() const { return pastP2ps_.empty() ? nullptr : &pastP2ps_.back(); }

  /// Adds the totals and the sends and recvs to a trace that has the collectives.
  void complete(LaneTrace& trace, const P2pMatcher& matcher) const {
    trace.traffic = traffic_;
    trace.calls.insert(trace.calls.end(), pastP2ps_.begin(), pastP2ps_.end());
    std::size_t listed = 0;
    for (auto open = matcher.p2ps().begin();
         open != matcher.p2ps().end() && ++listed <= kTraceLength; ++open) {
      trace.calls.push_back(traced(open->second));
    }
    std::ranges::stable_sort(trace.calls, {}, &TracedCall::made);
  }

 private:
  static TracedCall traced(const P2pMatcher::P2p& p2p) {
    return {.call = p2p.call,
            .peer = p2p.peer,
            .outcome = p2p.matched ? TracedCall::Outcome::Agreed : TracedCall::Outcome::Open,
            .made = p2p.submitted,
            .agreed = p2p.matched ? std::optional(p2p.matchedAt) : std::nullopt,
            .predicted = p2p.predicted};
  }

  Traffic traffic_;
  RingBuffer<TracedCall> pastP2ps_;
  Time lastAgreed_{};
};

}  // namespace checked_nccl
