#pragma once

#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// The offers that have met no recv, and the recvs that have met no offer. Each step takes
/// logarithmic time, however many tags are in use.
class Unpaired {
 public:
  void addRecv(const Call& recv, Seq number) { recvs_.emplace(recv.tag, recv.peer, number); }
  void dropRecv(const Call& recv, Seq number) { recvs_.erase({recv.tag, recv.peer, number}); }

  /// The oldest recv that names this sender, or else the oldest from any source, as on Gloo.
  std::optional<Seq> takeRecv(const OpenTransfer& offer) {
    const std::optional<Seq> named = take(recvs_, offer.call->tag, offer.from);
    return named ? named : take(recvs_, offer.call->tag, kAnyRank);
  }

  void addOffer(OpenTransfer offer) {
    for (const Rank source : {offer.from, kAnyRank}) {
      offerKeys_.emplace(offer.call->tag, source, arrivals_);
    }
    offers_.emplace(arrivals_++, std::move(offer));
  }

  /// The offer that came first among those that this recv would take.
  std::optional<OpenTransfer> takeOffer(const Call& recv) {
    const std::optional<Seq> arrival = take(offerKeys_, recv.tag, recv.peer);
    if (!arrival) {
      return std::nullopt;
    }
    OpenTransfer offer = std::move(offers_.extract(*arrival).mapped());
    offerKeys_.erase({recv.tag, recv.peer == kAnyRank ? offer.from : kAnyRank, *arrival});
    return offer;
  }

  /// In the order of their arrival.
  const std::map<Seq, OpenTransfer>& offers() const { return offers_; }

 private:
  /// A tag, a source and an age.
  using Index = std::set<std::tuple<int, Rank, Seq>>;

  static std::optional<Seq> take(Index& index, int tag, Rank source) {
    const auto oldest = index.lower_bound({tag, source, 0});
    if (oldest == index.end() || std::get<0>(*oldest) != tag || std::get<1>(*oldest) != source) {
      return std::nullopt;
    }
    return std::get<2>(index.extract(oldest).value());
  }

  Index recvs_;
  Index offerKeys_;  ///< Each offer is here twice: under its sender, and under kAnyRank.
  std::map<Seq, OpenTransfer> offers_;
  Seq arrivals_ = 0;
};

}  // namespace checked_nccl
