#include "core/protocol/status.hpp"

namespace checked_nccl {

CallPtr LaneStatus::call(Seq seq) const {
  for (const auto* list : {&calls, &warned}) {
    for (const Numbered& entry : *list) {
      if (entry.seq == seq) {
        return entry.call;
      }
    }
  }
  for (const SiteDivergence& divergence : divergences) {
    for (const Numbered& entry : {divergence.at, divergence.lastMet}) {
      if (entry.seq == seq && entry.call) {
        return entry.call;
      }
    }
  }
  return nullptr;
}

Exchange LaneStatus::exchangeWith(Rank peer) const {
  const auto found = std::ranges::find(exchanges, peer, &Exchange::peer);
  return found != exchanges.end() ? *found : Exchange{peer};
}

const LaneStatus* Status::lane(Id id) const {
  for (const LaneStatus& lane : lanes) {
    if (lane.id == id) {
      return &lane;
    }
  }
  return nullptr;
}

}  // namespace checked_nccl
