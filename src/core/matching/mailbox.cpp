#include "core/matching/mailbox.hpp"

#include <tuple>
#include <utility>

namespace checked_nccl {

std::optional<TransferMismatch> Mailbox::post(CallPtr call, Time now, Time extension) {
  const Seq number = next_++;
  Transfer& transfer = transfers_[number] = {
      .call = call, .peer = call->peer, .posted = now, .extension = extension};
  // A GPU recv is launched at once, so a correct program can leave before the sender has come.
  if (call->op == Op::Send || call->onGpu) {
    underWay_.insert(number);
  }
  if (call->isInvalid() || call->flaw.malformed) {  // It may not even have a peer.
    transfer.announced = call->op == Op::Recv;
    return std::nullopt;
  }
  const bool predictable = predicts_ && call->onGpu && call->peer != kAnyRank;
  transfer.predicted = predictable && predictor_.predicts(*call);
  if (call->op == Op::Send) {
    const Rank receiver = call->peer;
    ++exchanges_[receiver].told;
    ++exchanges_[receiver].sends;
    environment_.send(receiver, Offer{lane_, number, std::move(call)});
    return std::nullopt;
  }
  if (call->peer != kAnyRank) {
    ++exchanges_[call->peer].recvs;
  }
  if (const std::optional<OpenTransfer> offer = unpaired_.takeOffer(*call)) {
    return match(*offer, number, now);
  }
  unpaired_.addRecv(*call, number);
  // Unless sends are predicted, every one waits for its offer to be seen.
  transfer.announced = !predictable;
  if (predictable && !transfer.predicted) {
    environment_.send(call->peer, Fence{lane_, number, call->tag, predictor_.fenceFor(*call)});
  }
  return std::nullopt;
}

void Mailbox::answerUnmet(Environment& environment, Rank sender, const Offer& offer, bool stop) {
  if (offer.call->onGpu) {
    environment.send(sender, Accept{offer.lane, offer.number,
                                    stop ? Accept::Answer::Stop : Accept::Answer::Held});
  }
}

void Mailbox::noteFenced(Environment& environment, Rank receiver, const Fence& fence) {
  environment.send(receiver, Fence{.lane = fence.lane, .number = fence.number, .heard = true});
}

void Mailbox::receive(Rank from, const Fence& fence) {
  fence.heard ? noteAnnounced(fence.number, from) : predictor_.fence(from, fence.tag, fence.sends);
}

void Mailbox::noteAnnounced(Seq number, Rank by) {
  const auto found = transfers_.find(number);
  if (found != transfers_.end() && found->second.peer == by) {
    found->second.announced = true;
    environment_.notify({Event::Type::Progress, {lane_, number, true}});
  }
}

std::optional<TransferMismatch> Mailbox::receive(Rank from, const Offer& offer, Time now) {
  ++exchanges_[from].heard;
  OpenTransfer open{offer.number, from, offer.call};
  if (const std::optional<Seq> recv = unpaired_.takeRecv(open)) {
    return match(open, *recv, now);
  }
  unpaired_.addOffer(std::move(open));
  answerUnmet(environment_, from, offer, strayRecv_);
  return std::nullopt;
}

std::optional<TransferMismatch> Mailbox::match(const OpenTransfer& offer, Seq recvNumber,
                                               Time now) {
  Transfer& recv = transfers_.at(recvNumber);
  if (transferDifference(*offer.call, *recv.call) != Field::None) {
    recv.stopped = true;
    if (offer.call->onGpu) {
      environment_.send(offer.from, Accept{lane_, offer.number, Accept::Answer::Stop});
    }
    return TransferMismatch{offer.from, offer.call, recvNumber, recv.call};
  }
  recv.peer = offer.from;
  recv.sent = offer.call;
  noteMatched(recvNumber, recv, now);
  ++exchanges_[offer.from].told;
  exchanges_[offer.from].recvs += recv.call->peer == kAnyRank ? 1 : 0;
  environment_.send(offer.from, Accept{lane_, offer.number});
  environment_.notify({Event::Type::Matched, {lane_, recvNumber, true}});
  return std::nullopt;
}

void Mailbox::noteMatched(Seq number, Transfer& transfer, Time now) {
  transfer.matched = true;
  transfer.matchedAt = now;
  underWay_.erase(number);
  matched_.insert(number);
  runningOnCpu_ += transfer.call->onGpu ? 0 : 1;
}

void Mailbox::receive(Rank from, const Accept& accept, Time now) {
  exchanges_[from].heard += accept.answer == Accept::Answer::Matched ? 1 : 0;
  const auto found = transfers_.find(accept.number);
  if (found == transfers_.end() || found->second.peer != from || found->second.matched) {
    return;
  }
  if (accept.answer == Accept::Answer::Stop) {
    found->second.stopped = true;
  } else if (accept.answer == Accept::Answer::Held) {
    noteAnnounced(accept.number, from);
  } else {
    noteMatched(accept.number, found->second, now);
    environment_.notify({Event::Type::Matched, {lane_, accept.number, true}});
  }
}

void Mailbox::finish(Seq number) {
  const auto finished = transfers_.extract(number);
  if (!finished) {
    return;
  }
  const Call& call = *finished.mapped().call;
  attended_.erase(number);
  if (matched_.erase(number) != 0) {
    runningOnCpu_ -= call.onGpu ? 0 : 1;
  } else {
    underWay_.erase(number);
    unpaired_.dropRecv(call, number);
    if (call.op == Op::Recv && call.onGpu) {
      strayRecv_ = strayRecv_ || !finished.mapped().refused;
      predictor_.noteDropped(call);
    }
  }
}

const Mailbox::Transfer* Mailbox::find(Seq number) const {
  const auto found = transfers_.find(number);
  return found == transfers_.end() ? nullptr : &found->second;
}

template <typename Change>
void Mailbox::attend(Seq number, Change change) {
  if (const auto found = transfers_.find(number); found != transfers_.end()) {
    Transfer& transfer = found->second;
    change(transfer);
    if (transfer.waitedSince || transfer.indirect || transfer.brokenSince) {
      attended_.insert(number);
    } else {
      attended_.erase(number);
    }
  }
}

void Mailbox::markWaited(Seq number, std::optional<Time> since) {
  attend(number, [&](Transfer& own) {
    own.waitedSince = since && own.waitedSince ? own.waitedSince : since;
  });
}

void Mailbox::markIndirect(Seq number, std::optional<IndirectWait> wait) {
  attend(number, [&](Transfer& own) { own.indirect = wait; });
}

void Mailbox::markBroken(Seq number, Time now, bool refused) {
  attend(number, [&](Transfer& own) {
    own.brokenSince = own.brokenSince.value_or(now);
    own.refused = own.refused || refused;
  });
}

void Mailbox::setTimeout(Seq number, Time timeout) {
  attend(number, [&](Transfer& own) { own.timeout = timeout; });
}

bool Mailbox::isStopped(Seq number) const {
  const Transfer* transfer = find(number);
  return transfer != nullptr && transfer->stopped && !transfer->matched;
}

bool Mailbox::mayLaunch(Seq number) const {
  const Transfer* transfer = find(number);
  return transfer == nullptr || transfer->predicted || transfer->announced || transfer->matched;
}

void Mailbox::describe(LaneStatus& status) const {
  constexpr std::size_t kMostListed = 256;
  constexpr std::size_t kMostRead = 4096;
  for (const auto& [peer, exchange] : exchanges_) {
    status.exchanges.push_back(exchange);
    status.exchanges.back().peer = peer;
  }
  // The oldest for each pair of ranks and tag is enough to tell whether a wait can end.
  std::set<std::tuple<Op, Rank, Rank, int>> seen;
  std::size_t read = 0;
  const auto hasRoom = [&] {
    status.openCut = status.open.size() == kMostListed || ++read > kMostRead;
    return !status.openCut;
  };
  const auto list = [&](const OpenTransfer& open) {
    if (seen.emplace(open.call->op, open.from, open.call->peer, open.call->tag).second) {
      status.open.push_back(open);
    }
  };
  for (auto own = transfers_.begin(); own != transfers_.end() && hasRoom(); ++own) {
    if (!own->second.matched) {
      list({own->first, self_, own->second.call});
    }
  }
  const auto& offers = unpaired_.offers();
  for (auto offer = offers.begin(); offer != offers.end() && hasRoom(); ++offer) {
    list(offer->second);
  }
}

}  // namespace checked_nccl
