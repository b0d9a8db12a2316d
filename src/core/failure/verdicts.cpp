// How a fault that one rank has found becomes the one report of all.

#include <algorithm>
#include <utility>

#include "core/node.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {
namespace {

constexpr Time kArbiterDeadline = std::chrono::milliseconds(500);

}  // namespace

void Node::audit(const CallId& callId, SummaryPtr summary, Time now) {
  Lane* lane = find(callId.lane);
  if (lane == nullptr || lane->isOver(callId)) {
    return;
  }
  if (!callId.transfer) {
    lane->valueChecker().submit(callId.number, std::move(summary));
    judge(*lane, now);
    return;
  }
  // A message concerns two ranks, and its receiver has heard from both.
  const Mailbox::Transfer& transfer = lane->mailbox().transfers().at(callId.number);
  Summaries ends;
  if (transfer.sent && transfer.sent->valueCheck.value_or(0) != 0 && transfer.peer != self_) {
    ValueSummary received = *summary;
    std::ranges::for_each(received.received, [&](Piece& piece) { piece.peer = transfer.peer; });
    summary = std::make_shared<const ValueSummary>(std::move(received));
    ends[transfer.peer] = std::make_shared<const ValueSummary>(
        ValueSummary{.call = transfer.sent,
                     .checks = summary->checks,
                     .sent = {{self_, *transfer.sent->valueCheck}}});
  }
  ends[self_] = std::move(summary);
  if (std::optional<Finding> finding = diagnoseValues(ends)) {
    reportAlone(*lane, callId, std::move(*finding), now);
  } else {
    environment_.cleared(callId);
  }
}

void Node::judge(Lane& lane, Time now) {
  if (std::optional<ValueChecker::Fault> fault = lane.valueChecker().rule()) {
    fault->finding.seq = fault->seq;
    reportAlone(lane, {lane.spec().id, fault->seq}, std::move(fault->finding), now);
  }
}

void Node::reportTransferMismatch(Lane& lane, const TransferMismatch& mismatch, Time now) {
  reportAlone(lane, {lane.spec().id, mismatch.recvNumber, true},
              describeTransferMismatch(lane.spec(), self_, mismatch), now);
}

void Node::reportAlone(Lane& lane, const CallId& callId, Finding finding, Time now) {
  const LaneSpec& spec = lane.spec();
  const Ranks audience = sorted(spec.members);
  const auto arbiter = std::ranges::find_if(audience, [&](Rank r) { return !departure(r); });
  const PendingCall pending{.callId = callId, .call = lane.call(callId)};
  const Snapshot snapshot{
      self_, {{self_, {Presence::Answered, status({.about = {callId}, .history = true})}}}};
  finding.group = spec.name;
  addHistory({snapshot, spec, pending, options_.sites}, finding);
  propose({render(finding, environment_.random()), {spec.group}, callId, audience}, *arbiter, now);
}

void Node::propose(Verdict verdict, Rank arbiter, Time now) {
  if (!std::ranges::any_of(departures_, [&](const auto& entry) {
        const StatusPtr& farewell = entry.second.farewell;
        return farewell && farewell->cause && farewell->cause->id == verdict.report->id;
      })) {
    authored_.insert(verdict.report->id);
  }
  if (arbiter == self_) {
    arbitrate(std::move(verdict), now);
  } else {
    environment_.send(arbiter, verdict);
    proposals_.push_back({std::move(verdict), now + kArbiterDeadline});
  }
}

void Node::arbitrate(Verdict verdict, Time now) {
  for (const Id group : verdict.groups) {
    if (const auto failed = failedGroups_.find(group); failed != failedGroups_.end()) {
      verdict.report = failed->second;
    }
  }
  Ranks audience = std::exchange(verdict.audience, {});
  std::erase_if(audience, [&](Rank rank) {
    return rank == self_ || !knows(rank) || departures_.contains(rank);
  });
  const Ranks reliable = without(audience, std::exchange(verdict.silent, {}));
  spread(environment_, verdict, reliable);
  for (const Rank rank : without(audience, reliable)) {
    environment_.send(rank, verdict);
  }
  apply(verdict, now);
}

void Node::apply(const Verdict& verdict, Time now) {
  poll(now);
  std::set<Id> fresh;
  for (const Id group : verdict.groups) {
    if (failedGroups_.try_emplace(group, verdict.report).second) {
      fresh.insert(group);
    }
  }
  if (fresh.empty()) {
    // An earlier report let this call finish, but its values have been found wrong since.
    if (Lane* lane = find(verdict.subject.lane);
        lane != nullptr && lane->failure() && !verdict.subject.transfer) {
      lane->fail(lane->failure(), verdict.subject.number, now);
    }
    return;
  }
  ++activity_;
  environment_.publish(verdict.report, authored_.erase(verdict.report->id) != 0);
  for (auto& [id, lane] : lanes_) {
    if (fresh.contains(lane.spec().group)) {
      const bool subject = id == verdict.subject.lane && !verdict.subject.transfer;
      lane.fail(verdict.report, subject ? verdict.subject.number : 0, now);
    }
  }
}

}  // namespace checked_nccl
