#pragma once

#include <set>
#include <tuple>
#include <vector>

#include "core/call/call.hpp"
#include "core/call/vote.hpp"
#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Keeps a lane's agreed calls that deserve a warning.
///
/// The first member writes the warning from the others' answers, when they may be far past the
/// call or have left. So every member keeps its own call. All decide from the merged vote, and so
/// keep the same ones.
class CallWarnings {
 public:
  /// Once for each kind and pair of sites. The member that `writes` the warning then owes it.
  void add(Kind kind, const CallId& id, const StepCall& call, const Vote& result, bool writes,
           Time now) {
    constexpr std::size_t kMostKept = 32;
    if (!known_.emplace(kind, result.lowSite, result.highSite).second) {
      return;
    }
    if (kept_.size() == kMostKept) {
      kept_.erase(kept_.begin());
    }
    kept_.push_back({id.number, call.whole()});
    if (writes) {
      owed_.push_back({.callId = id, .call = call.whole(), .since = now, .warning = kind});
    }
  }

  const std::vector<Numbered>& kept() const { return kept_; }
  const std::vector<PendingCall>& owed() const { return owed_; }

  void settle(Seq seq) {
    std::erase_if(owed_, [&](const PendingCall& call) { return call.callId.number == seq; });
  }

 private:
  std::set<std::tuple<Kind, std::uint32_t, std::uint32_t>> known_;
  std::vector<Numbered> kept_;  ///< The latest.
  std::vector<PendingCall> owed_;
};

}  // namespace checked_nccl
