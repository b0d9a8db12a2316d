// How a fault that one rank has found becomes the one report of all.

#include <algorithm>
#include <utility>

#include "core/node.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {
namespace {

constexpr Time kArbiterDeadline = std::chrono::milliseconds(500);

}  // namespace

void Node::audit(const Ticket& ticket, SummaryPtr summary, Time now) {
  Lane* lane = find(ticket.lane);
  if (lane == nullptr || lane->isOver(ticket)) {
    return;
  }
  if (!ticket.transfer) {
    lane->auditor().submit(ticket.number, std::move(summary));
    judge(*lane, now);
    return;
  }
  // A message concerns two ranks, and its receiver has heard from both.
  const Mailbox::Transfer& transfer = lane->mailbox().transfers().at(ticket.number);
  Summaries ends;
  if (transfer.sent && transfer.sent->checksum && transfer.peer != self_) {
    Summary received = *summary;
    std::ranges::for_each(received.received, [&](Piece& piece) { piece.peer = transfer.peer; });
    summary = std::make_shared<const Summary>(std::move(received));
    ends[transfer.peer] =
        std::make_shared<const Summary>(Summary{.call = transfer.sent,
                                                .checks = summary->checks,
                                                .sent = {{self_, *transfer.sent->checksum}}});
  }
  ends[self_] = std::move(summary);
  if (std::optional<Finding> finding = diagnoseValues(ends)) {
    reportAlone(*lane, ticket, std::move(*finding), now);
  } else {
    environment_.cleared(ticket);
  }
}

void Node::judge(Lane& lane, Time now) {
  if (std::optional<Auditor::Fault> fault = lane.auditor().rule()) {
    fault->finding.seq = fault->seq;
    reportAlone(lane, {lane.spec().id, fault->seq}, std::move(fault->finding), now);
  }
}

void Node::reportMisfit(Lane& lane, const Misfit& misfit, Time now) {
  reportAlone(lane, {lane.spec().id, misfit.recvNumber, true},
              describeMisfit(lane.spec(), self_, misfit), now);
}

void Node::reportAlone(Lane& lane, const Ticket& ticket, Finding finding, Time now) {
  const LaneSpec& spec = lane.spec();
  const Ranks audience = sorted(spec.members);
  const auto arbiter = std::ranges::find_if(audience, [&](Rank r) { return !departure(r); });
  const Need need{.ticket = ticket, .call = lane.call(ticket)};
  const Census census{
      self_, {{self_, {Presence::Answered, status({.about = {ticket}, .history = true})}}}};
  finding.group = spec.name;
  addHistory({census, spec, need, options_.sites}, finding);
  propose({render(finding, environment_.random()), {spec.group}, ticket, audience}, *arbiter, now);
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
    return rank == self_ || !acquainted(rank) || departures_.contains(rank);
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
