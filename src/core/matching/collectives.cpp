#include "core/matching/collectives.hpp"

#include <algorithm>
#include <bit>

#include "core/base/check.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

/// How much a call weighs on memory, beyond what every call does.
std::size_t partsOf(const Call& call) {
  return call.form.sends.size() + (call.tensors.size() > kLongList ? call.tensors.size() : 0);
}

}  // namespace

Time aheadOfWatchdog(Time timeout, Time posted, Time since) {
  return std::max(timeout - std::min(kWatchdogLead, timeout / 2) - (since - posted), Time{});
}

Collectives::Collectives(Environment& environment, const LaneSpec& spec, Rank self,
                         SitePolicy policy)
    : index_(
          static_cast<std::size_t>(std::ranges::find(spec.members, self) - spec.members.begin())),
      policy_(policy),
      oldest_(spec.creation.empty() ? 1 : 0),
      finished_(oldest_),
      agreed_(oldest_),
      agreement_(environment, spec.id, spec.members, self, oldest_) {}

const Collectives::Entry& Collectives::at(Seq seq) const {
  INVARIANT(keeps(seq));
  return entries_[seq - oldest_];
}

void Collectives::post(CallPtr call, Time now, std::optional<Time> timeout) {
  auto& [known, vote] = votes_[std::bit_cast<std::uintptr_t>(call.get()) % votes_.size()];
  if (known != call) {
    known = call;
    vote = voteFor(*call, index_);
  }
  agreement_.post(vote);
  parts_ += partsOf(*call);
  entries_.push({std::move(call), vote, now, timeout});
}

std::optional<Vote> Collectives::agreeOnNext(Time now) {
  if (votedDown_ || agreed_ == next()) {
    return std::nullopt;
  }
  std::optional<Vote> result = agreement_.next();
  if (!result && (agreed_ < wanted_ || agreement_.mustListen())) {
    agreement_.listen(agreed_ < wanted_);
    result = agreement_.next();
  }
  if (!result) {
    return result;
  }
  lastProgress_ = now;
  votedDown_ = !result->approves(policy_);
  if (votedDown_) {
    return std::nullopt;
  }
  Entry& approved = entries_[agreed_++ - oldest_];
  approved.agreedAt = now;
  approved.apart = result->apart();
  if (approved.finished) {
    retire();
  }
  return result;
}

bool Collectives::ruledOut(Seq seq) const {
  if (votedDown_ || seq < agreed_) {
    return seq >= agreed_;
  }
  // Whatever follows a call that is ruled out would be paired with the wrong partner.
  for (Seq open = agreed_; open <= std::min(seq, agreed_ + Board::kWindow); ++open) {
    if (agreement_.visible(open, at(open).vote).conflicts(policy_)) {
      return true;
    }
  }
  return at(seq).vote.has(Vote::Invalid);
}

void Collectives::finish(Seq seq, Time now) {
  INVARIANT(seq < next());
  if (seq < finished_) {
    return;
  }
  Entry& entry = entries_[seq - oldest_];
  entry.finished = true;
  entry.broken = false;
  entry.finishedAt = now;
  if (seq < agreed_) {
    lastProgress_ = now;
    retire();
  }
}

void Collectives::markBroken(Seq seq) {
  if (keeps(seq)) {
    entries_[seq - oldest_].broken = true;
  }
}

/// Moves `finished_` on, and drops the calls that neither a trace nor a report can need.
void Collectives::retire() {
  constexpr std::size_t kMostPartsKept = 256;
  while (finished_ < agreed_ && entries_[finished_ - oldest_].finished) {
    ++finished_;
  }
  agreement_.noteFinished(finished_);
  for (; oldest_ + (parts_ > kMostPartsKept ? kHistory : kTraceLength) < finished_; ++oldest_) {
    parts_ -= partsOf(*entries_.front().call);
    entries_.pop_front();
  }
  INVARIANT(oldest_ <= finished_ && finished_ <= agreed_ && agreed_ <= next());
}

PendingCall Collectives::pending(const LaneSpec& spec, Seq seq) const {
  const Entry& open = at(seq);
  const Time since = std::max(open.posted, lastProgress_);
  const Time timeout = open.timeout.value_or(spec.timeout);
  return {.callId = {spec.id, seq},
          .call = open.call,
          .since = since,
          .timeout = open.call->onGpu ? aheadOfWatchdog(timeout, open.posted, since) : timeout,
          .matched = seq < agreed_,
          .ruledOut = seq == agreed_ && ruledOut(seq),
          .votedDown = seq == agreed_ && votedDown_,
          .broken = open.broken};
}

std::vector<TracedCall> Collectives::trace() const {
  using Outcome = TracedCall::Outcome;
  std::vector<TracedCall> calls;
  // A rank that has run far ahead keeps the calls around the first open one, where any fault is.
  const Seq end = std::min(next(), agreed_ + kTraceLength / 2);
  for (Seq seq = std::max({oldest_, Seq{1}, end - std::min(end, Seq{kTraceLength})}); seq < end;
       ++seq) {
    const Entry& made = at(seq);
    TracedCall& call = calls.emplace_back(
        TracedCall{.call = made.call, .seq = seq, .peer = made.call->peer, .made = made.posted});
    if (seq < agreed_) {
      call.outcome = made.apart ? Outcome::Apart : Outcome::Agreed;
      call.agreed = made.agreedAt;
    } else if (seq == agreed_ && ruledOut(seq)) {
      call.outcome = Outcome::Refused;
    }
    call.ended = made.finishedAt != Time{} ? std::optional(made.finishedAt) : std::nullopt;
  }
  return calls;
}

}  // namespace checked_nccl
