#include "core/matching/prediction/predictor.hpp"

#include "core/base/hash.hpp"

namespace checked_nccl {

std::uint64_t Predictor::digestOf(const Vote& vote) const {
  Hasher hasher;
  hasher.add(vote.family).add(vote.fields).add(vote.shapes).add(vote.label).add(vote.balance);
  if (policy_ == SitePolicy::Error) {
    hasher.add(vote.has(Vote::AnySite)).add(vote.stack);
    std::ranges::for_each(vote.site, [&](auto frame) { hasher.add(frame); });
    std::ranges::for_each(vote.names, [&](auto name) { hasher.add(name); });
  }
  return hasher.finish();
}

std::uint64_t Predictor::digestOf(const Call& call, const Vote& vote) const {
  const bool needsAgreement = call.op == Op::Barrier || call.op == Op::MonitoredBarrier ||
                              call.op == Op::CheckReplicas || info(call.op).makesGroup ||
                              call.valueCheck;
  return needsAgreement || vote.has(Vote::Invalid) || vote.has(Vote::Unchecked) ? 0
                                                                                : digestOf(vote);
}

[[gnu::hot]] bool Predictor::predicts(Seq seq, std::uint64_t digest) {
  const bool fenced = !fenced_.empty() && fenced_.erase(seq) != 0;
  if (fenced || seq != learnt_ || !routine_.expects(digest)) {
    return false;
  }
  routine_.repeat(digest);
  ++learnt_;
  return true;
}

void Predictor::noteAgreed(Seq seq, const Vote& result, std::uint64_t digest) {
  if (seq != learnt_) {
    return;
  }
  ++learnt_;
  // An unchecked call was let through without fitting, so to repeat it proves nothing.
  const std::uint64_t own = result.has(Vote::Unchecked) ? 0 : digest;
  // A member that has predicted the call has gone on without this result.
  result.has(Vote::Predicted) ? routine_.repeat(own) : routine_.add(digestOf(result), own);
}

}  // namespace checked_nccl
