#pragma once

#include <algorithm>
#include <utility>

#include "core/matching/collectives.hpp"
#include "core/matching/mailbox.hpp"

namespace checked_nccl {

/// Keeps a lane's totals and its finished transfers, for `stats` and traces. No decision uses them.
class LaneRecorder {
 public:
  void count(const Call& call, bool predicted) {
    traffic_.count(call);
    traffic_.predicted += predicted ? 1 : 0;
  }

  /// `last` is the member that the others were waiting for, or kAnyRank.
  void noteAgreed(Time posted, Rank last, Rank self, Time now) {
    // Calls that were open together have waited together, so that time counts once.
    const Time waited = now - std::max(posted, std::exchange(lastAgreed_, now));
    if (last == self) {
      ++traffic_.arrivedLast;
    } else if (last != kAnyRank) {
      traffic_.waitedFor[last] += waited;
    }
  }

  void noteFinished(const Mailbox::Transfer& transfer, std::optional<Time> at) {
    if (transfer.matched && transfer.matchedAt > transfer.posted) {
      traffic_.waitedFor[transfer.peer] += transfer.matchedAt - transfer.posted;
    }
    if (pastTransfers_.size() == kTraceLength) {
      pastTransfers_.pop_front();
    }
    pastTransfers_.push(traced(transfer));
    pastTransfers_.back().ended = at;
  }

  /// Null before the first.
  const TracedCall* lastTransfer() const {
    return pastTransfers_.empty() ? nullptr : &pastTransfers_.back();
  }

  /// Adds the totals and the transfers to a trace that has the collectives.
  void complete(LaneTrace& trace, const Mailbox& mailbox) const {
    trace.traffic = traffic_;
    trace.calls.insert(trace.calls.end(), pastTransfers_.begin(), pastTransfers_.end());
    std::size_t listed = 0;
    for (auto open = mailbox.transfers().begin();
         open != mailbox.transfers().end() && ++listed <= kTraceLength; ++open) {
      trace.calls.push_back(traced(open->second));
    }
    std::ranges::stable_sort(trace.calls, {}, &TracedCall::made);
  }

 private:
  static TracedCall traced(const Mailbox::Transfer& transfer) {
    return {.call = transfer.call,
            .peer = transfer.peer,
            .outcome = transfer.matched ? TracedCall::Outcome::Agreed : TracedCall::Outcome::Open,
            .made = transfer.posted,
            .agreed = transfer.matched ? std::optional(transfer.matchedAt) : std::nullopt,
            .predicted = transfer.predicted};
  }

  Traffic traffic_;
  RingBuffer<TracedCall> pastTransfers_;
  Time lastAgreed_{};
};

}  // namespace checked_nccl
