// What must happen before a rank may abort work that it has launched.

#include <algorithm>

#include "core/node.hpp"

namespace checked_nccl {

void Node::failBehind(const Lane& lane, const Ticket& ticket, const ReportPtr& report, Time now) {
  // With no arbiter, so that it has failed here before anything is aborted.
  arbitrate({report, {lane.spec().group}, ticket, sorted(lane.spec().members)}, now);
}

RollCall& Node::rollCall(Id lane) {
  return rollCalls_.try_emplace(lane, environment_, lane, self_).first->second;
}

void Node::brace(const Lane& lane, Time patience) {
  rollCall(lane.spec().id).answer(lane.spec().members, patience);
}

void Node::handle(Rank /*from*/, const Braced& braced, Time /*now*/) {
  rollCall(braced.lane).receive(braced);
}

void Node::advanceRollCalls(Time now) {
  // A process that is being ended says farewell while its program is still blocked.
  const auto gone = [&](Rank rank) {
    const Departure* left = departure(rank);
    return left != nullptr &&
           (!left->farewell || !left->farewell->exiting || now > left->at + kFarewellLimit + kTick);
  };
  for (auto& [lane, call] : rollCalls_) {
    call.advance(gone);
  }
}

Time Node::abortsHeldUntil() const {
  Time until{};
  for (const auto& [lane, call] : rollCalls_) {
    until = std::max(until, call.holdsUntil());
  }
  return until;
}

}  // namespace checked_nccl
