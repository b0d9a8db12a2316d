#include "core/failure/notices.hpp"

#include "core/base/ranks.hpp"
#include "core/base/text.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {

Notices::Said Notices::said(const CallId& call) const {
  const auto found = subjects_.find(call);
  return found != subjects_.end() ? found->second.said : Said{};
}

Notices::Subject& Notices::subjectOf(const Evidence& evidence) {
  const CallId& call = evidence.pending.callId;
  Subject& subject = subjects_[call];
  subject.name =
      callName(evidence.lane.name, call.transfer ? std::nullopt : std::optional(call.number));
  subject.since = evidence.pending.since;
  return subject;
}

void Notices::ofStall(const Evidence& evidence, Finding& finding, Time now) {
  offer(evidence, finding, "stall at " + subjectOf(evidence).name, now);
}

void Notices::ofCycle(const Evidence& evidence, Finding& finding, Time now) {
  const bool offered = offer(evidence, finding, "possible deadlock", now);
  subjectOf(evidence).said.cycle = offered;
}

void Notices::ofLoss(const Evidence& evidence, Finding& finding) {
  if (Subject& subject = subjectOf(evidence); !std::exchange(subject.said.loss, true)) {
    environment_.locate(finding);
    environment_.notice(renderNotice(
        finding, cat("notice: ", finding.summary, " while ", subject.name, " was on the GPU")));
  }
}

bool Notices::offer(const Evidence& evidence, Finding& finding, const std::string& headline,
                    Time now) {
  const CallId& call = evidence.pending.callId;
  Subject& subject = subjectOf(evidence);
  Ranks waiting;
  for (const Row& row : finding.rows) {
    append(waiting, row.call ? row.ranks : Ranks{});
  }
  // The lowest of them goes first, since that is the log which people read.
  if (subject.said.quietUntil == Time{} &&
      std::ranges::any_of(waiting, [&](Rank rank) { return rank < peers_.self(); })) {
    subject.said.quietUntil = now + kSampleLead;
  }
  if (now < subject.said.quietUntil) {
    return false;
  }
  subject.said.stall = true;
  const Ranks known = peers_.known();
  const auto first = std::ranges::find_if(
      known, [&](Rank rank) { return !peers_.gone(rank) && !evidence.snapshot.silent(rank); });
  const Rank arbiter = first != known.end() ? *first : peers_.self();
  environment_.locate(finding);
  release(call, subject);
  subject.claim = {renderStall(finding, cat("notice: ", headline, ": ", finding.summary)),
                   where(known, [&](Rank rank) { return evidence.snapshot.silent(rank); }), arbiter,
                   now + kArbiterSilences * kSilence};
  send(arbiter, {call, finding.suspects.empty() ? waiting : finding.suspects});
  return true;
}

bool Notices::release(const CallId& call, Subject& subject) {
  const std::optional<Claim> claim = std::exchange(subject.claim, std::nullopt);
  if (!claim || claim->state == Claim::State::Refused) {
    return false;
  }
  send(claim->arbiter, {call});
  return claim->state == Claim::State::Printed;
}

void Notices::send(Rank arbiter, const NoticeClaim& claim) {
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
  const auto found = subjects_.find(grant.call);
  if (found == subjects_.end()) {
    return;
  }
  if (std::optional<Claim>& claim = found->second.claim;
      claim && claim->state == Claim::State::Offered) {
    claim->state = grant.granted ? Claim::State::Printed : Claim::State::Refused;
    if (grant.granted) {
      environment_.notice(claim->notice->text);
      tellOfStall(without(peers_.known(), claim->silent), claim->notice);
    }
  }
}

void Notices::receive(Rank from, const Stalled& stalled) {
  peers_.noteInterested(from);
  tellOfStall(stalled.onward, nullptr);
}

void Notices::tellOfStall(const Ranks& ranks, ReportPtr notice) {
  for (const Rank head : peers_.spread(Stalled{}, peers_.presentOf(ranks))) {
    peers_.noteInterested(head);
  }
  environment_.notify({Event::Type::Stalled, {}, std::move(notice)});
}

void Notices::tick(const std::set<CallId>& open, Time now) {
  for (auto entry = subjects_.begin(); entry != subjects_.end();) {
    auto& [call, subject] = *entry;
    if (!open.contains(call)) {
      const Lane* lane = lanes_.find(call.lane);
      if ((release(call, subject) || subject.said.loss) && (lane == nullptr || !lane->failed())) {
        environment_.notice(printable(cat("checked_nccl: notice withdrawn: ", subject.name,
                                          " went ahead after ", seconds(now - subject.since))));
      }
      entry = subjects_.erase(entry);
      continue;
    }
    if (subject.claim && subject.claim->state == Claim::State::Refused) {
      // The other rank's wait may end before this one's, so the notice is offered again.
      subject.claim.reset();
      subject.said = {.loss = subject.said.loss, .quietUntil = now + std::max(stall_, kSampleLead)};
    } else if (subject.claim && now >= subject.claim->deadline) {
      receive({call, true});
    }
    ++entry;
  }
}

}  // namespace checked_nccl
