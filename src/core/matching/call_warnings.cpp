#include "core/matching/call_warnings.hpp"

namespace checked_nccl {

void CallWarnings::add(Kind kind, const CallId& id, const StepCall& call, const Vote& result,
                       bool writes, Time now) {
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

void CallWarnings::settle(Seq seq) {
  std::erase_if(owed_, [&](const PendingCall& call) { return call.callId.number == seq; });
}

}  // namespace checked_nccl
