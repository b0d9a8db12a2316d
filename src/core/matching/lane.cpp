#include "core/matching/lane.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

constexpr Seq kHistory = 8;
constexpr std::size_t kMostPartsKept = 256;

/// NCCL's watchdog ends the process at the timeout, and a report takes a moment to make.
constexpr Time kWatchdogLead = std::chrono::seconds(3);

/// The time that is left from `since` for a GPU call whose own clock began at `posted`.
Time aheadOfWatchdog(Time timeout, Time posted, Time since) {
  return std::max(timeout - std::min(kWatchdogLead, timeout / 2) - (since - posted), Time{});
}

TracedCall traced(const Mailbox::Transfer& transfer) {
  return {.call = transfer.call,
          .peer = transfer.peer,
          .outcome = transfer.matched ? TracedCall::Outcome::Agreed : TracedCall::Outcome::Open,
          .made = transfer.posted,
          .agreed = transfer.matched ? std::optional(transfer.matchedAt) : std::nullopt};
}

}  // namespace

Lane::Lane(Environment& environment, LaneSpec spec, Rank self, SitePolicy policy)
    : environment_(environment),
      spec_(std::move(spec)),
      index_(
          static_cast<std::size_t>(std::ranges::find(spec_.members, self) - spec_.members.begin())),
      policy_(policy),
      first_(spec_.creation.empty() ? 1 : 0),
      finished_(first_),
      agreed_(first_),
      agreement_(environment, spec_.id, spec_.members, self, first_),
      mailbox_(environment, spec_.id, self),
      valueChecker_(environment, spec_.id, spec_.members, self) {}

Ranks Lane::watched() const {
  constexpr std::size_t kSmallGroup = 16;
  if (spec_.members.size() > kSmallGroup) {
    return agreement_.neighbours();
  }
  Ranks others = spec_.members;
  others.erase(others.begin() + static_cast<long>(index_));
  return others;
}

void Lane::extendTimeout(Time extra) {
  extension_ = std::min(kForever, extension_ + extra);
  firstExtended_ = nextSeq();
  firstExtendedTransfer_ = mailbox_.nextNumber();
}

void Lane::post(CallPtr call, Time now, std::optional<Time> timeout) {
  if (extension_ != Time{}) {
    timeout = timeout.value_or(spec_.timeout) + extension_;
  }
  auto& [known, vote] = votes_[std::bit_cast<std::uintptr_t>(call.get()) % votes_.size()];
  if (known != call) {
    known = call;
    vote = voteFor(*call, index_);
  }
  agreement_.post(vote);
  if (nextSeq() != 0) {
    traffic_.count(*call);
  }
  parts_ += call->form.sends.size();
  entries_.push({std::move(call), vote, now, timeout});
}

std::optional<TransferMismatch> Lane::postTransfer(CallPtr call, Time now) {
  traffic_.count(*call);
  return mailbox_.post(std::move(call), now, extension_);
}

void Lane::poll(Time now, bool listen) {
  wanted_ = listen ? nextSeq() : wanted_;
  bool listening = false;
  while (!votedDown_ && agreed_ < nextSeq()) {
    if (const std::optional<Vote> result = agreement_.next()) {
      decide(*result, now);
      listening = false;
    } else if (!listening && (agreed_ < wanted_ || agreement_.mustListen())) {
      agreement_.listen(agreed_ < wanted_);
      listening = true;
    } else {
      return;
    }
  }
}

void Lane::decide(const Vote& result, Time now) {
  lastProgress_ = now;
  if (!result.approves(policy_)) {
    votedDown_ = true;
    return;
  }
  const Seq seq = agreed_++;
  Entry& approved = entries_[seq - first_];
  approved.agreed = now;
  approved.apart = result.has(Vote::SitesDiffer);
  allChoseGpu_ = allChoseGpu_ ||
                 (approved.call->creation.gpuChoice == GpuChoice::Chosen && result.lacksGpu == 0);
  if (seq != 0) {
    noteWait(approved, result, now);
  }
  if (result.has(Vote::ChecksValues)) {
    noteValueCheck(seq, result);
  }
  const CallId callId{spec_.id, seq};
  if (seq != 0 && siteLog_.record(seq, approved.call, result) && policy_ == SitePolicy::Warn &&
      index_ == 0) {
    warnings_.push_back({.callId = callId, .call = approved.call, .since = now, .warning = true});
  }
  if (approved.finished) {
    retire();
  }
  environment_.matched(callId, kAnyRank);
}

void Lane::noteWait(const Entry& entry, const Vote& result, Time now) {
  // Calls that were open together have waited together, so that time counts once.
  const Time waited = now - std::max(entry.posted, std::exchange(lastAgreed_, now));
  if (result.last == index_ + 1) {
    ++traffic_.arrivedLast;
  } else if (result.last != 0 && result.last <= spec_.members.size()) {
    traffic_.waitedFor[spec_.members[result.last - 1U]] += waited;
  }
}

void Lane::noteValueCheck(Seq seq, const Vote& result) {
  if (!result.has(Vote::SkipsValues)) {
    valueChecker_.expect(seq);
    if (entry(seq).finished) {
      valueChecker_.submit(seq, nullptr);
    }
  } else if (index_ == 0 && !result.has(Vote::Unchecked) &&
             !std::exchange(valueChecksDiffered_, true)) {
    environment_.notice(
        printable(cat("checked_nccl: notice: only some ranks have value checks on at ",
                      callName(spec_.name, seq), ", so none are made")));
  }
}

bool Lane::ruledOut(Seq seq) const {
  if (votedDown_ || seq < agreed_) {
    return seq >= agreed_;
  }
  // Whatever follows a doomed call would be paired with the wrong partner.
  for (Seq open = agreed_; open <= std::min(seq, agreed_ + Board::kWindow); ++open) {
    if (agreement_.visible(open, entry(open).vote).conflicts(policy_)) {
      return true;
    }
  }
  return entry(seq).vote.has(Vote::Invalid);
}

void Lane::finish(const CallId& callId, Time now) {
  broken_.erase(callId);
  if (callId.number >= (callId.transfer ? firstExtendedTransfer_ : firstExtended_)) {
    extension_ = {};
  }
  if (callId.transfer) {
    waitedTransfers_.erase(callId.number);
    const auto found = mailbox_.transfers().find(callId.number);
    if (found == mailbox_.transfers().end()) {
      return;
    }
    const Mailbox::Transfer& transfer = found->second;
    if (transfer.matched && transfer.matchedAt > transfer.posted) {
      traffic_.waitedFor[transfer.peer] += transfer.matchedAt - transfer.posted;
    }
    if (pastTransfers_.size() == kTraceLength) {
      pastTransfers_.pop_front();
    }
    pastTransfers_.push(traced(transfer));
    pastTransfers_.back().ended = failure_ ? std::nullopt : std::optional(now);
    mailbox_.finish(callId.number);
    return;
  }
  if (callId.number < finished_ || callId.number >= nextSeq()) {
    return;
  }
  entries_[callId.number - first_].finished = true;
  entries_[callId.number - first_].ended = now;
  if (valueChecker_.owes(callId.number)) {
    valueChecker_.submit(callId.number, nullptr);
  }
  if (callId.number < agreed_) {
    lastProgress_ = now;
    retire();
  }
}

void Lane::retire() {
  while (finished_ < agreed_ && entry(finished_).finished) {
    ++finished_;
  }
  agreement_.noteFinished(finished_);
  for (; first_ + (parts_ > kMostPartsKept ? kHistory : kTraceLength) < finished_; ++first_) {
    parts_ -= entries_.front().call->form.sends.size();
    entries_.pop_front();
  }
}

void Lane::markBroken(const CallId& callId, Time now, const std::string& rejection) {
  broken_.emplace(callId, now);
  if (!callId.transfer && !rejection.empty()) {
    rejected_ = callId.number;
    rejection_ = rejection;
  }
}

void Lane::markWaited(Seq number, std::optional<Time> since) {
  if (since) {
    waitedTransfers_.emplace(number, *since);
  } else {
    waitedTransfers_.erase(number);
  }
}

void Lane::fail(const ReportPtr& report, Seq keep, Time now) {
  if (!failure_) {
    failure_ = report;
    failedAt_ = now;
    firstExpiry_ = now + kForever;
    for (Seq seq = finished_; seq < nextSeq(); ++seq) {
      const Entry& open = entry(seq);
      firstExpiry_ = std::min(firstExpiry_, open.posted + open.timeout.value_or(spec_.timeout));
    }
    for (const auto& [number, transfer] : mailbox_.transfers()) {
      if (waitedTransfers_.contains(number)) {
        firstExpiry_ = std::min(firstExpiry_, transfer.posted + spec_.timeout + transfer.extension);
      }
    }
    environment_.failed(spec_.id, report);
  }
  // `finished_` stays where it is, since peers read it as "ran to its end".
  for (Seq seq = finished_; seq < nextSeq(); ++seq) {
    Entry& open = entries_[seq - first_];
    if (!open.finished && (seq >= keep || broken_.contains({spec_.id, seq}))) {
      open.finished = true;
      environment_.ended({spec_.id, seq}, failure_);
    }
  }
  while (!mailbox_.transfers().empty()) {
    const CallId callId{spec_.id, mailbox_.transfers().begin()->first, true};
    finish(callId, now);
    environment_.ended(callId, failure_);
  }
}

void Lane::beginClose(Stack at, Time now) {
  if (!closingSince_) {
    closingSince_ = now;
    closedAt_ = std::move(at);
  }
}

std::optional<CallId> Lane::firstUnfinished(bool startedOnly) const {
  for (Seq seq = finished_; seq < (startedOnly ? agreed_ : nextSeq()); ++seq) {
    if (!entry(seq).finished || (seq >= agreed_ && !failure_)) {
      return CallId{spec_.id, seq};
    }
  }
  for (const auto& [number, transfer] : mailbox_.transfers()) {
    if (transfer.matched || (transfer.call->op == Op::Send && !startedOnly)) {
      return CallId{spec_.id, number, true};
    }
  }
  return std::nullopt;
}

void Lane::dropWarning(Seq seq) {
  std::erase_if(warnings_,
                [&](const PendingCall& pending) { return pending.callId.number == seq; });
}

PendingCall Lane::pending(Seq seq) const {
  const Entry& open = entry(seq);
  const Time since = std::max(open.posted, lastProgress_);
  const Time timeout = open.timeout.value_or(spec_.timeout);
  return {.callId = {spec_.id, seq},
          .call = open.call,
          .since = since,
          .timeout = open.call->onGpu ? aheadOfWatchdog(timeout, open.posted, since) : timeout,
          .matched = seq < agreed_,
          .ruledOut = seq == agreed_ && ruledOut(seq),
          .votedDown = seq == agreed_ && votedDown_,
          .broken = broken_.contains({spec_.id, seq})};
}

std::vector<PendingCall> Lane::needs() const {
  std::vector<PendingCall> needs = warnings_;
  if (failure_) {
    return needs;
  }
  if (finished_ < agreed_) {
    needs.push_back(pending(finished_));
  }
  for (const auto& [callId, since] : broken_) {
    if (!callId.transfer && callId.number > finished_ && callId.number < agreed_) {
      needs.push_back(pending(callId.number));
    }
  }
  if (agreed_ < nextSeq()) {
    needs.push_back(pending(agreed_));
  }
  for (const auto& [number, transfer] : mailbox_.transfers()) {
    const CallId callId{spec_.id, number, true};
    const auto waited = waitedTransfers_.find(number);
    const auto broken = broken_.find(callId);
    const Time timeout = spec_.timeout + transfer.extension;
    PendingCall pending{
        .callId = callId,
        .call = transfer.call,
        .peer = transfer.peer,
        .timeout = transfer.call->onGpu ? aheadOfWatchdog(timeout, {}, {}) : timeout,
        .matched = transfer.matched,
        .broken = broken != broken_.end()};
    if (waited != waitedTransfers_.end()) {
      pending.since = waited->second;
    } else if (pending.broken) {
      pending.since = broken->second;
    } else if (closingSince_ && (transfer.matched || transfer.call->op == Op::Send)) {
      pending.since = *closingSince_;
      pending.droppable = true;
    } else {
      continue;
    }
    needs.push_back(std::move(pending));
  }
  return needs;
}

bool Lane::running() const {
  // The end of a GPU operation runs none of the program's code, so it cannot break a deadlock.
  return !failure_ && ((finished_ < agreed_ && !entry(agreed_ - 1).call->onGpu) ||
                       std::ranges::any_of(mailbox_.transfers(), [](auto& t) {
                         return t.second.matched && !t.second.call->onGpu;
                       }));
}

CallPtr Lane::call(const CallId& callId) const {
  if (callId.transfer) {
    const auto found = mailbox_.transfers().find(callId.number);
    return found == mailbox_.transfers().end() ? nullptr : found->second.call;
  }
  const bool held = callId.number >= first_ && callId.number < nextSeq();
  return held ? entry(callId.number).call : nullptr;
}

bool Lane::isMatched(const CallId& callId) const {
  if (callId.transfer) {
    const auto found = mailbox_.transfers().find(callId.number);
    return found == mailbox_.transfers().end() || found->second.matched;
  }
  return callId.number < agreed_;
}

bool Lane::isOfferSeen(const CallId& callId) const {
  const auto found = mailbox_.transfers().find(callId.number);
  return found == mailbox_.transfers().end() || found->second.call->op == Op::Recv ||
         found->second.held || found->second.matched;
}

bool Lane::isOver(const CallId& callId) const {
  return callId.transfer ? !mailbox_.transfers().contains(callId.number)
                         : callId.number < finished_ || entry(callId.number).finished;
}

LaneTrace Lane::trace() const {
  using Outcome = TracedCall::Outcome;
  LaneTrace trace{spec_.id, spec_.name, spec_.device, spec_.members, failure_ != nullptr,
                  {},       traffic_};
  // A rank that has run far ahead keeps the calls around the first open one, where any fault is.
  const Seq end = std::min(nextSeq(), agreed_ + kTraceLength / 2);
  for (Seq seq = std::max({first_, Seq{1}, end - std::min(end, Seq{kTraceLength})}); seq < end;
       ++seq) {
    const Entry& made = entry(seq);
    TracedCall& call = trace.calls.emplace_back(
        TracedCall{.call = made.call, .seq = seq, .peer = made.call->peer, .made = made.posted});
    if (seq < agreed_) {
      call.outcome = made.apart ? Outcome::Apart : Outcome::Agreed;
      call.agreed = made.agreed;
    } else if (seq == agreed_ && ruledOut(seq)) {
      call.outcome = Outcome::Refused;
    }
    call.ended = made.ended != Time{} ? std::optional(made.ended) : std::nullopt;
  }
  trace.calls.insert(trace.calls.end(), pastTransfers_.begin(), pastTransfers_.end());
  std::size_t listed = 0;
  for (auto open = mailbox_.transfers().begin();
       open != mailbox_.transfers().end() && ++listed <= kTraceLength; ++open) {
    trace.calls.push_back(traced(open->second));
  }
  std::ranges::stable_sort(trace.calls, {}, &TracedCall::made);
  return trace;
}

LaneStatus Lane::status(std::optional<CallId> about, bool history) const {
  LaneStatus status{.id = spec_.id,
                    .group = spec_.group,
                    .name = spec_.name,
                    .posted = nextSeq(),
                    .finished = finished_,
                    .closing = closing(),
                    .closedAt = closedAt_,
                    .failure = failure_};
  mailbox_.describe(status);
  // The oldest open call is always given: it may be what the asker's own call should have met.
  const Seq subject = about && !about->transfer ? std::min(about->number, nextSeq()) : nextSeq();
  const Seq from = history ? subject - std::min(subject, kHistory) : subject;
  for (Seq seq = std::max(from, first_); about && seq <= subject && seq < nextSeq(); ++seq) {
    status.calls.push_back({seq, entry(seq).call});
  }
  if (agreed_ < nextSeq() && !status.call(agreed_)) {
    status.calls.push_back({agreed_, entry(agreed_).call});
  }
  if (about) {
    status.rejected = rejected_;
    status.rejection = rejection_;
    status.finishedBy = agreement_.finishedBy(subject);
  }
  if (about && history) {
    status.divergences = siteLog_.divergences();
    status.warned = siteLog_.warned();
  }
  return status;
}

}  // namespace checked_nccl
