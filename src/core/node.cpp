#include "core/node.hpp"

#include "core/base/check.hpp"
#include "core/base/hash.hpp"
#include "core/base/timing.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {
namespace {

template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

/// Calls from before a fault may finish, but not for ever, and not once a member has gone.
void abandonStuckCalls(Lane& lane, const Peers& peers, Time now) {
  constexpr Time kGrace = std::chrono::seconds(1);
  const Lane::Failure& failure = lane.failure();
  if (lane.failed() && now >= failure.at + kGrace && lane.firstUnfinished(false) &&
      (now >= failure.at + lane.spec().timeout ||
       std::ranges::any_of(lane.spec().members, [&](Rank r) { return peers.gone(r); }))) {
    RARE_BRANCH("calls from before a fault are given up");
    lane.fail(failure.report, 0, now);
  }
}

}  // namespace

Lane& Node::open(const LaneSpec& spec, Time now) {
  Lane& lane = lanes_.open(environment_, spec, peers_.self());
  for (const Rank keeper : keepersOf(spec.members, peers_.self())) {
    peers_.noteInterested(keeper);
  }
  Lanes::Early early = lanes_.takeEarly(spec.id);
  if (early.board) {
    attachBoard(spec.id, std::move(early.board), early.boardBytes, now);
  }
  for (const auto& [from, message] : early.messages) {
    receive(from, message, now);
  }
  if (const ReportPtr failure = verdicts_.failureOf(spec.group)) {
    RARE_BRANCH("a lane opens in a group that has failed");
    lane.fail(failure, 0, now);
  }
  return lane;
}

[[gnu::hot]] bool Node::post(Lane& lane, const StepCall& call, Time now,
                             std::optional<Time> timeout) {
  own_.noteCall();
  if (isTransfer(call->op)) [[unlikely]] {
    return postTransfer(lane, call, now);
  }
  lane.post(call, now, timeout);
  return true;
}

bool Node::postTransfer(Lane& lane, const StepCall& call, Time now) {
  const CallId id = lane.nextId(*call);
  const CallPtr invalid = call->isInvalid() ? call.whole() : nullptr;
  const std::optional<TransferMismatch> mismatch = lane.postTransfer(call, now);
  if (mismatch) {
    reportMismatch(lane, *mismatch, now);
  } else if (invalid) {
    reportAlone(lane, id, *describeInvalidTransfer(peers_.self(), invalid), now);
  }
  return !mismatch && !invalid;
}

[[gnu::hot]] void Node::finish(Lane& lane, const CallId& id, Time now) {
  own_.noteActivity();
  lane.finish(id, now);
  if (lane.valueChecker().hasUndecided()) [[unlikely]] {
    decideValues(lane, now);
  }
}

void Node::checkValues(Lane& lane, const CallId& id, SummaryPtr summary, Time now) {
  if (lane.isOver(id)) {
    return;
  }
  if (!id.transfer) {
    lane.valueChecker().submit(id.number, std::move(summary));
    decideValues(lane, now);
    return;
  }
  // A message concerns two ranks, and its receiver has heard from both.
  const Mailbox::Transfer& transfer = *lane.mailbox().find(id.number);
  const Rank self = peers_.self();
  Summaries ends;
  if (transfer.sent && transfer.sent->valueCheck.value_or(0) != 0 && transfer.peer != self) {
    ValueSummary received = *summary;
    std::ranges::for_each(received.received, [&](Piece& piece) { piece.peer = transfer.peer; });
    summary = std::make_shared<const ValueSummary>(std::move(received));
    ends[transfer.peer] = std::make_shared<const ValueSummary>(
        ValueSummary{.call = transfer.sent,
                     .checks = summary->checks,
                     .sent = {{self, *transfer.sent->valueCheck}}});
  }
  ends[self] = std::move(summary);
  if (std::optional<Finding> finding = diagnoseValues(ends)) {
    reportAlone(lane, id, std::move(*finding), now);
  } else {
    environment_.notify({Event::Type::ValuesCleared, id});
  }
}

void Node::decideValues(Lane& lane, Time now) {
  if (std::optional<ValueChecker::Fault> fault = lane.valueChecker().decide()) {
    fault->finding.seq = fault->seq;
    reportAlone(lane, {lane.spec().id, fault->seq}, std::move(fault->finding), now);
  }
}

void Node::submitSample(Lane& lane, Id series, SamplePtr sample, Time now) {
  sample ? lane.replicas().submit(series, std::move(sample), now)
         : lane.replicas().end(series, now);
  failIfDiverged(lane, now);
}

void Node::failIfDiverged(Lane& lane, Time now) {
  if (ReportPtr report = lane.replicas().takeFailure()) {
    const LaneSpec& spec = lane.spec();
    const CallId next{spec.id, lane.collectives().next()};
    verdicts_.impose({std::move(report), {spec.group}, next, sorted(spec.members)}, true, now);
  }
}

void Node::warnOfDroppedSend(const Lane& lane, const CallId& id, Time now) {
  const CallPtr call = lane.call(id);
  const std::uint64_t key = call ? hashOf(lane.spec().group, call->site->hash) : 0;
  if (call && !call->marks.unchecked && warnings_.isNew(key)) {
    Finding finding = describeDroppedSend(peers_.self(), call);
    finding.group = lane.spec().name;
    warnings_.raise(lane.spec().members.front(), {key, environment_.publish(finding)}, now);
  }
}

void Node::noticeOpenGate(const Lane& lane, const CallId& id, Time now) {
  const CallPtr call = lane.call(id);
  const std::string text =
      cat("checked_nccl: notice: the ", info(call->op).name, " at ", fullPlace(call->site->stack),
          " no longer waits for the other ranks of group \"", lane.spec().name, "\", since rank ",
          peers_.self(), " kept waiting there in vain. Its calls are still compared",
          call->valueCheck ? ", but their values are not checked while a rank is late." : ".");
  warnings_.raise(lane.spec().members.front(),
                  {.key = hashOf(call->site->hash), .notice = printable(text)}, now);
}

void Node::reportMismatch(Lane& lane, const TransferMismatch& mismatch, Time now) {
  reportAlone(lane, {lane.spec().id, mismatch.recvNumber, true},
              describeTransferMismatch(lane.spec(), peers_.self(), mismatch), now);
}

/// Reports a fault that this rank has found without asking any other.
void Node::reportAlone(Lane& lane, const CallId& id, Finding finding, Time now) {
  const LaneSpec& spec = lane.spec();
  const Rank self = peers_.self();
  const PendingCall pending{.callId = id, .call = lane.call(id)};
  const Snapshot snapshot{
      self, {{self, {Presence::Answered, own_.answer({.about = {id}, .history = true})}}}};
  finding.group = spec.name;
  addHistory({snapshot, spec, pending}, finding);
  verdicts_.propose(
      {environment_.publish(std::move(finding)), {spec.group}, id, spec.members},
      [](Rank) { return true; }, kSilence, now);
}

void Node::failBehind(const Lane& lane, const CallId& id, const ReportPtr& report, Time now) {
  verdicts_.impose({report, {lane.spec().group}, id, sorted(lane.spec().members)}, false, now);
}

const ReportPtr& Node::failInternally(const std::string& what, Time now) {
  if (!verdicts_.jobFailure()) {
    const ReportPtr report = environment_.publish(describeInternalError(peers_.self(), what));
    verdicts_.impose({.report = report, .audience = peers_.known(), .wholeJob = true}, true, now);
  }
  return verdicts_.jobFailure();
}

void Node::askToConnect(Lane& lane) {
  const LaneSpec& spec = lane.spec();
  if (!lane.noteConnectRequest()) {
    return;
  }
  if (lane.collectives().index() == 0) {
    spread(environment_, Connect{spec.id}, without(spec.members, {peers_.self()}));
  } else {
    environment_.send(spec.members.front(), Connect{spec.id});
  }
  environment_.notify({Event::Type::Connect, {spec.id}});
}

/// The lane that a message is for. A message that comes before its lane is kept until that opens.
Lane* Node::addressee(Id id, Rank from, const Message& message) {
  Lane* lane = lanes_.find(id);
  if (Lanes::Early* early = lane == nullptr ? lanes_.early(id) : nullptr) {
    early->messages.emplace_back(from, message);
  }
  return lane;
}

void Node::receive(Rank from, const Message& message, Time now) {
  const auto toReplicas = [&](Id id, FunctionRef<void(ReplicaChecker&)> pass) {
    peers_.noteInterested(from);
    if (Lane* lane = addressee(id, from, message)) {
      pass(lane->replicas());
      failIfDiverged(*lane, now);
    }
  };
  std::visit(Overloaded{[&](const MergedVotes& votes) {
                          if (Lane* lane = addressee(votes.lane, from, message)) {
                            lane->agreement().receive(from, votes);
                            lane->poll(now, false);
                          }
                        },
                        [&](const Hurry& hurry) {
                          if (Lane* lane = addressee(hurry.lane, from, message)) {
                            lane->agreement().hurry(hurry.until, from);
                            lane->poll(now, false);
                          }
                        },
                        [&](const GiveWay& step) {
                          if (Lane* lane = addressee(step.lane, from, message)) {
                            lane->clearance().receive(step);
                          }
                        },
                        [&](const Fence& fence) { receiveFence(from, fence); },
                        [&](const Offer& offer) { receiveOffer(from, offer, now); },
                        [&](const Accept& accept) {
                          peers_.noteInterested(from);
                          if (Lane* lane = lanes_.find(accept.lane)) {
                            own_.noteActivity();
                            lane->mailbox().receive(from, accept, now);
                          }
                        },
                        [&](const Query& query) {
                          lanes_.hurry(now);
                          escalation_.noteQuery(query.route.empty() ? from : query.route.front(),
                                                query, now);
                          if (query.survey || std::ranges::any_of(query.about, [&](auto& id) {
                                return lanes_.find(id.lane);
                              })) {
                            peers_.noteInterested(from);
                          }
                          round_.answer(from, query);
                        },
                        [&](const Reply& reply) {
                          if (survey_.receive(reply, now)) {
                            peers_.noteInterested(from);
                          } else if (round_.receive(reply, now)) {
                            lanes_.poll(now);
                            escalation_.advance(now);
                          }
                        },
                        [&](const Verdict& verdict) { verdicts_.receive(verdict, now); },
                        [&](const Farewell& farewell) { peerGone(from, {now, farewell.status}); },
                        [&](const SubmitValues& values) {
                          if (Lane* lane = lanes_.find(values.lane)) {
                            lane->poll(now, false);
                            lane->valueChecker().receive(from, values);
                            decideValues(*lane, now);
                          }
                        },
                        [&](const ValuesCleared& cleared) {
                          if (Lane* lane = lanes_.find(cleared.lane)) {
                            lane->valueChecker().clear(cleared.end);
                          }
                        },
                        [&](const ReadyToAbort& ready) { abortBarrier_.receive(ready); },
                        [&](const NoticeClaim& claim) { notices_.receive(from, claim); },
                        [&](const NoticeGrant& grant) { notices_.receive(grant); },
                        [&](const Stalled& stalled) { notices_.receive(from, stalled); },
                        [&](const SampleTally& tally) {
                          toReplicas(tally.lane, [&](auto& to) { to.receive(from, tally, now); });
                        },
                        [&](const SampleQuery& query) {
                          toReplicas(query.lane, [&](auto& to) { to.receive(query, now); });
                        },
                        [&](const SampleReply& reply) {
                          toReplicas(reply.lane, [&](auto& to) { to.receive(reply, now); });
                        },
                        [&](const SamplesSettled& settled) {
                          toReplicas(settled.lane, [&](auto& to) { to.receive(settled); });
                        },
                        [&](const Warning& warning) { warnings_.receive(from, warning); },
                        [&](const WarningHeard& heard) { warnings_.receive(heard); },
                        [&](const Connect& connect) { receiveConnect(from, connect); }},
             message);
}

void Node::receiveOffer(Rank from, const Offer& offer, Time now) {
  peers_.noteInterested(from);
  Lane* lane = addressee(offer.lane, from, offer);
  if (lane == nullptr || lane->failed()) {
    const bool stop = lane != nullptr || lanes_.leftStrayRecv(offer.lane);
    Mailbox::answerUnmet(environment_, from, offer, stop);
  } else {
    own_.noteActivity();
    if (const auto mismatch = lane->mailbox().receive(from, offer, now)) {
      reportMismatch(*lane, *mismatch, now);
    }
  }
}

void Node::receiveFence(Rank from, const Fence& fence) {
  peers_.noteInterested(from);
  if (Lane* lane = addressee(fence.lane, from, fence)) {
    lane->mailbox().receive(from, fence);
  }
  if (!fence.heard) {
    Mailbox::noteFenced(environment_, from, fence);
  }
}

void Node::receiveConnect(Rank from, const Connect& connect) {
  spread(environment_, connect, connect.onward);
  Lane* lane = addressee(connect.lane, from, Connect{connect.lane});
  if (lane != nullptr && lane->collectives().index() == 0) {
    askToConnect(*lane);
  } else if (lane != nullptr && lane->noteConnectRequest()) {
    environment_.notify({Event::Type::Connect, {connect.lane}});
  }
}

void Node::attachBoard(Id id, std::shared_ptr<void> memory, std::size_t bytes, Time now) {
  if (Lane* lane = lanes_.find(id)) {
    INVARIANT(bytes == lane->agreement().boardBytes());
    lane->agreement().attach(std::move(memory));
    lane->poll(now, false);
    environment_.notify({Event::Type::Progress, {id}});
  } else if (Lanes::Early* early = lanes_.early(id)) {
    early->board = std::move(memory);
    early->boardBytes = bytes;
  }
}

void Node::peerGone(Rank rank, const Departure& departure) {
  peers_.noteGone(rank, departure);
  escalation_.hurry();
}

void Node::tick(Time now) {
  constexpr Time kDeciderLag = std::chrono::seconds(1);  // Its last word can trail its end.
  for (auto& [id, lane] : lanes_) {
    lane.tick(now);
  }
  verdicts_.tick(now);
  for (auto& [id, lane] : lanes_) {
    abandonStuckCalls(lane, peers_, now);
    decideValues(lane, now);
    lane.replicas().tick(now);
    failIfDiverged(lane, now);
    const Departure* gone = peers_.departure(lane.valueChecker().decider());
    if (gone != nullptr && now >= gone->at + kDeciderLag && !lane.failed()) {
      lane.valueChecker().clear(lane.collectives().next());
    }
  }
  escalation_.tick(now);
  survey_.advance(now);
  warnings_.tick(now);
  abortBarrier_.tick(now);
}

}  // namespace checked_nccl
