#include "core/matching/mailbox.hpp"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

namespace checked_nccl {

bool Mailbox::pairs(const OpenTransfer& offer, const Call& recv) {
  return (recv.peer == kAnyRank || recv.peer == offer.from) && recv.tag == offer.call->tag;
}

std::optional<TransferMismatch> Mailbox::post(CallPtr call, Time now, Time extension) {
  const Seq number = next_++;
  transfers_[number] = {.call = call, .peer = call->peer, .posted = now, .extension = extension};
  if (call->isInvalid() || call->flaw.malformed) {  // It may not even have a peer.
    return std::nullopt;
  }
  if (call->op == Op::Send) {
    const Rank receiver = call->peer;
    environment_.send(receiver, Offer{lane_, number, std::move(call)});
    return std::nullopt;
  }
  const auto offer = std::ranges::find_if(offers_, [&](auto& o) { return pairs(o, *call); });
  if (offer == offers_.end()) {
    recvs_.push_back(number);
    return std::nullopt;
  }
  const OpenTransfer taken = std::move(*offer);
  offers_.erase(offer);
  return match(taken, number, now);
}

void Mailbox::noteHeld(Environment& environment, Rank sender, const Offer& offer) {
  if (offer.call->onGpu) {
    environment.send(sender, Accept{offer.lane, offer.number, true});
  }
}

std::optional<TransferMismatch> Mailbox::receive(Rank from, const Offer& offer, Time now) {
  OpenTransfer open{offer.number, from, offer.call};
  const auto recv =
      std::ranges::find_if(recvs_, [&](Seq n) { return pairs(open, *transfers_.at(n).call); });
  if (recv == recvs_.end()) {
    offers_.push_back(std::move(open));
    noteHeld(environment_, from, offer);
    return std::nullopt;
  }
  const Seq number = *recv;
  recvs_.erase(recv);
  return match(open, number, now);
}

std::optional<TransferMismatch> Mailbox::match(const OpenTransfer& offer, Seq recvNumber,
                                               Time now) {
  Transfer& recv = transfers_.at(recvNumber);
  if (transferDifference(*offer.call, *recv.call) != Field::None) {
    return TransferMismatch{offer.from, offer.call, recvNumber, recv.call};
  }
  recv.peer = offer.from;
  recv.matched = true;
  recv.matchedAt = now;
  recv.sent = offer.call;
  environment_.send(offer.from, Accept{lane_, offer.number});
  environment_.notify({Event::Type::Matched, {lane_, recvNumber, true}, nullptr, offer.from});
  return std::nullopt;
}

void Mailbox::receive(Rank from, const Accept& accept, Time now) {
  const auto found = transfers_.find(accept.number);
  if (found == transfers_.end() || found->second.peer != from || found->second.matched) {
    return;
  }
  if (accept.onlyHeld) {
    found->second.held = true;
    environment_.notify({Event::Type::Progress, {lane_, accept.number, true}});
  } else {
    found->second.matched = true;
    found->second.matchedAt = now;
    environment_.notify({Event::Type::Matched, {lane_, accept.number, true}, nullptr, self_});
  }
}

void Mailbox::finish(Seq number) {
  if (const auto finished = transfers_.extract(number); finished && !finished.mapped().matched) {
    recvs_.remove(number);
  }
}

const Mailbox::Transfer* Mailbox::find(Seq number) const {
  const auto found = transfers_.find(number);
  return found == transfers_.end() ? nullptr : &found->second;
}

void Mailbox::markWaited(Seq number, std::optional<Time> since) {
  if (const auto found = transfers_.find(number);
      found != transfers_.end() && !(since && found->second.waitedSince)) {
    found->second.waitedSince = since;
  }
}

void Mailbox::markBroken(Seq number, Time now) {
  if (const auto found = transfers_.find(number); found != transfers_.end()) {
    found->second.brokenSince = found->second.brokenSince.value_or(now);
  }
}

bool Mailbox::isOfferSeen(Seq number) const {
  const Transfer* transfer = find(number);
  return transfer == nullptr || transfer->call->op == Op::Recv || transfer->held ||
         transfer->matched;
}

void Mailbox::describe(LaneStatus& status) const {
  constexpr std::size_t kMostListed = 256;
  // The oldest for each pair of ranks and tag is enough to tell whether a wait can end.
  std::set<std::tuple<Op, Rank, Rank, int>> seen;
  const auto list = [&](const OpenTransfer& open) {
    if (status.open.size() == kMostListed) {
      status.openCut = true;
    } else if (seen.emplace(open.call->op, open.from, open.call->peer, open.call->tag).second) {
      status.open.push_back(open);
    }
  };
  for (const auto& [number, transfer] : transfers_) {
    if (!transfer.matched) {
      list({number, self_, transfer.call});
    }
  }
  std::ranges::for_each(offers_, list);
}

}  // namespace checked_nccl
