#pragma once

#include <set>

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
  std::uint64_t digestOf(const Call& call, const Vote& vote) const;

  /// Takes this rank's next call, and returns whether it is predicted.
  bool predicts(Seq seq, std::uint64_t digest);

  /// Takes each agreed call in turn, with this rank's digest of it.
  void noteAgreed(Seq seq, const Vote& result, std::uint64_t digest);

  /// This call, which is yet to be made, will not be predicted.
  void fence(Seq seq) { fenced_.insert(seq); }

 private:
  std::uint64_t digestOf(const Vote& vote) const;

  SitePolicy policy_;
  Routine routine_{kLongestRoutine};
  Seq learnt_;  ///< The routine has the calls below this, and can speak only of the next.
  std::set<Seq> fenced_;
};

}  // namespace checked_nccl
