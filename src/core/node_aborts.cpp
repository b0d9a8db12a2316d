// What must happen before a rank may abort work that it has launched.

#include <algorithm>

#include "core/node.hpp"

namespace checked_nccl {

void Node::failBehind(const Lane& lane, const CallId& callId, const ReportPtr& report, Time now) {
  // With no arbiter, so that it has failed here before anything is aborted.
  arbitrate({report, {lane.spec().group}, callId, sorted(lane.spec().members)}, now);
}

AbortBarrier& Node::abortBarrier(Id lane) {
  return abortBarriers_.try_emplace(lane, environment_, lane, self_).first->second;
}

void Node::markReadyToAbort(const Lane& lane, Time patience) {
  abortBarrier(lane.spec().id).answer(lane.spec().members, patience);
}

void Node::handle(Rank /*from*/, const ReadyToAbort& ready, Time /*now*/) {
  abortBarrier(ready.lane).receive(ready);
}

void Node::advanceAbortBarriers(Time now) {
  // A process that is being ended says farewell while its program is still blocked.
  const auto gone = [&](Rank rank) {
    const Departure* left = departure(rank);
    return left != nullptr &&
           (!left->farewell || !left->farewell->exiting || now > left->at + kFarewellLimit + kTick);
  };
  for (auto& [lane, call] : abortBarriers_) {
    call.advance(gone);
  }
}

Time Node::abortsHeldUntil() const {
  Time until{};
  for (const auto& [lane, call] : abortBarriers_) {
    until = std::max(until, call.holdsUntil());
  }
  return until;
}

}  // namespace checked_nccl
