#include "core/matching/clearance.hpp"

#include "core/base/check.hpp"

namespace checked_nccl {

void Clearance::ask(Seq seq) {
  Inquiry& inquiry = inquiries_[seq];
  inquiry.wanted = true;
  if (!inquiry.decision) {
    request(seq);
  }
}

std::optional<bool> Clearance::decision(Seq seq) const {
  const auto found = inquiries_.find(seq);
  return found == inquiries_.end() ? std::nullopt : found->second.decision;
}

void Clearance::receive(const GiveWay& message) {
  switch (message.stage) {
    case GiveWay::Stage::Request:
      return request(message.seq);
    case GiveWay::Stage::Question:
      return poll(message);
    case GiveWay::Stage::Answer:
      return gather(message);
    case GiveWay::Stage::Granted:
    case GiveWay::Stage::Refused:
      return decide(message);
  }
}

void Clearance::request(Seq seq) {
  if (std::exchange(inquiries_[seq].asked, true)) {
    return;
  }
  if (place_.parent) {
    environment_.send(*place_.parent, GiveWay{spec_.id, seq, GiveWay::Stage::Request});
  } else {
    poll({spec_.id, seq, GiveWay::Stage::Question});
  }
}

void Clearance::poll(const GiveWay& question) {
  const Seq seq = question.seq;
  const auto self = static_cast<Rank>(collectives_.index());
  Inquiry& inquiry = inquiries_[seq];
  inquiry.recount = !question.places.empty();
  inquiry.shown = collectives_.keeps(seq) && (!inquiry.recount || contains(question.places, self));
  inquiry.awaited = place_.children.size() + 1;
  inquiry.answer = {spec_.id, seq, GiveWay::Stage::Answer};
  GiveWay own = inquiry.answer;
  if (inquiry.shown) {
    const Collectives::Entry& entry = collectives_.at(seq);
    own.vote = collectives_.voteAt(seq);
    own.vote->balance = balanceWith(*entry.call, collectives_.index(), question.places);
    if (entry.call->op == Op::AllToAll || entry.call->op == Op::AllToAllSingle) {
      own.places = {self};
    }
  }
  collectives_.fence(seq);
  passDown(question);
  gather(own);
}

void Clearance::gather(const GiveWay& answer) {
  Inquiry& inquiry = inquiries_[answer.seq];
  INVARIANT(inquiry.awaited != 0);
  GiveWay& all = inquiry.answer;
  append(all.places, answer.places);
  if (all.vote && answer.vote) {
    all.vote->merge(*answer.vote);
  } else if (answer.vote) {
    all.vote = answer.vote;
  }
  if (--inquiry.awaited != 0) {
    return;
  }
  if (place_.parent) {
    return environment_.send(*place_.parent, all);
  }
  const bool fits = all.vote && all.vote->approves(collectives_.policy());
  if (fits && !inquiry.recount && !all.places.empty()) {
    RARE_BRANCH("the parts of an all_to_all are compared among those who have made it");
    poll({spec_.id, all.seq, GiveWay::Stage::Question, {}, all.places});
  } else {
    decide({spec_.id, all.seq, fits ? GiveWay::Stage::Granted : GiveWay::Stage::Refused});
  }
}

void Clearance::decide(const GiveWay& decision) {
  Inquiry& inquiry = inquiries_[decision.seq];
  inquiry.asked = false;
  passDown(decision);
  if (inquiry.shown && !inquiry.decision) {
    inquiry.decision = decision.stage == GiveWay::Stage::Granted;
    environment_.notify({Event::Type::Progress, {spec_.id}});
  } else if (inquiry.wanted && !inquiry.decision && decision.seq >= collectives_.agreed()) {
    RARE_BRANCH("a call was made after its rank had answered, so it asks again");
    request(decision.seq);
  }
}

void Clearance::passDown(const GiveWay& message) {
  for (const Rank child : place_.children) {
    environment_.send(child, message);
  }
}

void Clearance::tick() {
  std::erase_if(inquiries_, [&](const auto& entry) {
    return entry.first < collectives_.agreed() && entry.second.awaited == 0 && !entry.second.asked;
  });
}

}  // namespace checked_nccl
