#include "core/failure/notices.hpp"

#include "core/base/ranks.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {

void Notices::offer(const CallId& call, const Ranks& about, std::string text, Rank arbiter,
                    Time now) {
  end(call);
  own_[call] = {std::move(text), arbiter, now + 2 * kSilence};
  claim(arbiter, {call, about});
}

bool Notices::takeRefusal(const CallId& call) {
  const auto found = own_.find(call);
  return found != own_.end() && found->second.state == Notice::State::Refused &&
         own_.erase(call) != 0;
}

bool Notices::end(const CallId& call) {
  const auto notice = own_.extract(call);
  if (!notice || notice.mapped().state == Notice::State::Refused) {
    return false;
  }
  claim(notice.mapped().arbiter, {call});
  return notice.mapped().state == Notice::State::Printed;
}

void Notices::claim(Rank arbiter, const NoticeClaim& claim) {
  if (arbiter == peers_.self()) {
    receive(arbiter, claim);
  } else if (!peers_.gone(arbiter)) {
    peers_.noteInterested(arbiter);
    environment_.send(arbiter, claim);
  }
}

void Notices::receive(Rank from, const NoticeClaim& claim) {
  granted_.erase({from, claim.call});
  if (claim.about.empty()) {
    return;
  }
  Ranks news = claim.about;
  for (const auto& [holder, about] : granted_) {
    news = peers_.gone(holder.first) ? news : without(news, about);
  }
  const NoticeGrant grant{claim.call, !news.empty()};
  if (grant.granted) {
    granted_[{from, claim.call}] = claim.about;
  }
  if (from == peers_.self()) {
    receive(grant);
  } else {
    peers_.noteInterested(from);
    environment_.send(from, grant);
  }
}

void Notices::receive(const NoticeGrant& grant) {
  const auto found = own_.find(grant.call);
  if (found == own_.end() || found->second.state != Notice::State::Offered) {
    return;
  }
  found->second.state = grant.granted ? Notice::State::Printed : Notice::State::Refused;
  if (grant.granted) {
    environment_.notice(found->second.text);
  }
}

void Notices::tick(Time now) {
  for (const auto& [call, notice] : own_) {
    if (now >= notice.deadline) {
      receive({call, true});
    }
  }
}

}  // namespace checked_nccl
