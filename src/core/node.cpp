#include "core/node.hpp"

#include <algorithm>
#include <utility>

#include "core/protocol/spread.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostClosedKept = 16;
constexpr std::size_t kMostCreationsKept = 256;
constexpr std::size_t kMostFarewells = 64;
constexpr Time kLastCallsGrace = 1s;
constexpr Time kJudgeLag = 1s;  ///< A ruling can trail the news that its judge is gone.

}  // namespace

void Node::meet(Rank rank) {
  const auto place = static_cast<std::size_t>(rank);
  if (knows(rank)) {
    departures_.erase(rank);
  }
  known_.resize(std::max(known_.size(), place + 1));
  known_[place] = true;
}

bool Node::knows(Rank rank) const {
  const auto place = static_cast<std::size_t>(rank);
  return place < known_.size() && known_[place];
}

Ranks Node::knownRanks() const {
  Ranks ranks;
  for (Rank rank = 0; std::cmp_less(rank, known_.size()); ++rank) {
    if (knows(rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void Node::noteCreation(const std::string& name, CallPtr call) {
  if (creations_.size() == kMostCreationsKept) {
    creations_.pop_back();
  }
  creations_.emplace_front(name, std::move(call));
}

Lane& Node::open(const LaneSpec& spec, Time now) {
  const Id id = spec.id;
  Lane& lane = lanes_.try_emplace(id, environment_, spec, self_, options_.sites).first->second;
  if (auto board = earlyBoards_.extract(id)) {
    attachBoard(id, std::move(board.mapped().memory), board.mapped().bytes, now);
  }
  if (auto messages = earlyMessages_.extract(id)) {
    for (const auto& [from, message] : messages.mapped()) {
      receive(from, message, now);
    }
  }
  if (const auto failed = failedGroups_.find(lane.spec().group); failed != failedGroups_.end()) {
    lane.fail(failed->second, 0, now);
  }
  return lane;
}

Lane* Node::find(Id lane) {
  const auto found = lanes_.find(lane);
  return found == lanes_.end() ? nullptr : &found->second;
}

CallId Node::nextCallId(Lane& lane, const Call& call) {
  const bool transfer = isTransfer(call.op);
  return {lane.spec().id, transfer ? lane.mailbox().nextNumber() : lane.nextSeq(), transfer};
}

bool Node::post(Lane& lane, CallPtr call, Time now, std::optional<Time> timeout) {
  ++activity_;
  if (!exiting_) {  // The program has got over whatever went wrong before.
    cause_.reset();
    raised_.reset();
  }
  if (!isTransfer(call->op)) {
    lane.post(std::move(call), now, timeout);
    return true;
  }
  const CallId callId = nextCallId(lane, *call);
  if (const auto mismatch = lane.postTransfer(call, now)) {
    reportTransferMismatch(lane, *mismatch, now);
    return false;
  }
  if (call->isInvalid()) {
    reportAlone(lane, callId, *describeInvalidTransfer(self_, call), now);
  }
  return !call->isInvalid();
}

void Node::finish(const CallId& callId, Time now) {
  ++activity_;
  if (Lane* lane = find(callId.lane)) {
    lane->finish(callId, now);
    judge(*lane, now);
  }
}

void Node::release(const CallId& callId, Time now) {
  finish(callId, now);
  environment_.ended(callId, nullptr);
}

std::uint64_t Node::beginWait(std::int64_t thread, const CallId& callId, bool bounded, Time now) {
  Lane* lane = find(callId.lane);
  if (lane != nullptr && callId.transfer && lane->closing()) {
    bounded = true;  // A closing lane gives up a send that would deadlock it.
  } else if (lane != nullptr && callId.transfer && lane->call(callId)) {
    lane->markWaited(callId.number, now);
  }
  waiters_.push_back({++activity_, thread, callId, bounded});
  return activity_;
}

void Node::endWait(std::uint64_t handle) {
  ++activity_;
  const auto waiter = std::ranges::find(waiters_, handle, &Waiter::handle);
  const CallId callId = waiter->callId;
  waiters_.erase(waiter);
  if (Lane* lane = find(callId.lane); lane != nullptr && callId.transfer) {
    lane->markWaited(callId.number, std::nullopt);
  }
}

std::optional<Wait> Node::describeWait(std::int64_t thread, const CallId& callId) {
  const Lane* lane = find(callId.lane);
  CallPtr call = lane != nullptr && !lane->failure() ? lane->call(callId) : nullptr;
  if (!call) {
    return std::nullopt;
  }
  return Wait{.thread = thread,
              .callId = callId,
              .call = std::move(call),
              .matched = lane->isMatched(callId)};
}

void Node::close(Id id) {
  auto entry = lanes_.extract(id);
  if (!entry) {
    return;
  }
  ++activity_;
  if (recentlyClosed_.size() == kMostClosedKept) {
    recentlyClosed_.pop_front();
  }
  const Lane& lane = entry.mapped();
  LaneStatus& status = recentlyClosed_.emplace_back(lane.status(CallId{id, lane.nextSeq()}, true));
  status.closing = true;
  status.open.clear();
  status.finishedBy.clear();
  closed_.insert(id);
  if (!lane.spec().device.empty()) {
    if (closedTraces_.size() == kMostClosedKept) {
      closedTraces_.pop_front();
    }
    closedTraces_.push_back(lane.trace());
  }
}

std::vector<LaneTrace> Node::traces() const {
  std::vector<LaneTrace> traces(closedTraces_.begin(), closedTraces_.end());
  for (const auto& [id, lane] : lanes_) {
    if (!lane.spec().device.empty()) {
      traces.push_back(lane.trace());
    }
  }
  std::ranges::stable_sort(traces, std::greater{}, [](const LaneTrace& trace) {
    return std::pair(trace.name == "default", trace.members.size());
  });
  return traces;
}

void Node::sayFarewell() {
  // The nearest ranks keep the farewell, and pass it to any other that misses this one later.
  Ranks ranks = knownRanks();
  std::rotate(ranks.begin(), std::ranges::upper_bound(ranks, self_), ranks.end());
  ranks.resize(std::min(ranks.size(), kMostFarewells));
  ranks.insert(ranks.end(), correspondents_.begin(), correspondents_.end());
  Query everything{.history = true};
  for (const auto& [id, lane] : lanes_) {
    everything.about.push_back({id, lane.nextSeq()});
  }
  for (const LaneStatus& lane : recentlyClosed_) {
    everything.about.push_back({lane.id});
  }
  const Message farewell = Farewell{status(everything)};
  for (const Rank rank : ranks) {
    if (rank != self_ && !departures_.contains(rank) && unheard_.insert(rank).second) {
      environment_.send(rank, farewell);
    }
  }
}

void Node::receive(Rank from, const Message& message, Time now) {
  std::visit([&](const auto& content) { handle(from, content, now); }, message);
}

Lane* Node::addressee(Id id, Rank from, const Message& message) {
  Lane* lane = find(id);
  if (lane == nullptr && !closed_.contains(id)) {
    earlyMessages_[id].emplace_back(from, message);
  }
  return lane;
}

void Node::handle(Rank from, const MergedVotes& merged, Time now) {
  if (Lane* lane = addressee(merged.lane, from, merged)) {
    lane->agreement().receive(from, merged);
    lane->poll(now, false);
  }
}

void Node::handle(Rank from, const Offer& offer, Time now) {
  correspondents_.insert(from);
  Lane* lane = addressee(offer.lane, from, offer);
  if (lane == nullptr) {
    Mailbox::noteHeld(environment_, from, offer);
  }
  if (lane == nullptr || lane->failure()) {
    return;
  }
  ++activity_;
  if (const auto mismatch = lane->mailbox().receive(from, offer, now)) {
    reportTransferMismatch(*lane, *mismatch, now);
  }
}

void Node::handle(Rank from, const Accept& accept, Time now) {
  if (Lane* lane = find(accept.lane)) {
    ++activity_;
    lane->mailbox().receive(from, accept, now);
  }
}

void Node::handle(Rank from, const Query& query, Time now) {
  poll(now);
  if (!query.onward.empty()) {
    Query passed = query;
    passed.route.push_back(from);
    Ranks onward = std::exchange(passed.onward, {});
    std::erase_if(onward, [&](Rank rank) { return departures_.contains(rank); });
    spread(environment_, std::move(passed), onward);
  }
  inquiry_.noteQuery(query.route.empty() ? from : query.route.front(), query, now);
  Reply reply{query.round, status(query), {}, query.route};
  for (const Rank rank : query.vanished) {
    if (const Departure* gone = departure(rank); gone != nullptr && gone->farewell) {
      reply.farewells.push_back(gone->farewell);
    }
  }
  if (std::ranges::any_of(query.about, [&](auto& t) { return lanes_.contains(t.lane); })) {
    correspondents_.insert(from);
  }
  environment_.send(from, reply);
}

void Node::handle(Rank /*from*/, const Reply& reply, Time now) {
  if (!reply.route.empty()) {
    Reply passed = reply;
    passed.route.pop_back();
    environment_.send(reply.route.back(), passed);
    return;
  }
  for (const StatusPtr& farewell : reply.farewells) {
    departures_.try_emplace(farewell->rank, Departure{now, {}}).first->second.farewell = farewell;
  }
  poll(now);
  inquiry_.receive(reply.status->rank, reply, now);
}

void Node::handle(Rank /*from*/, const Verdict& verdict, Time now) {
  if (verdict.audience.empty()) {
    spread(environment_, verdict, verdict.onward);
    apply(verdict, now);
  } else {
    arbitrate(verdict, now);
  }
}

void Node::handle(Rank from, const Farewell& farewell, Time now) {
  peerGone(from, now);
  departures_[from].farewell = farewell.status;
  environment_.send(from, FarewellHeard{});
}

void Node::handle(Rank from, const FarewellHeard& /*heard*/, Time /*now*/) { unheard_.erase(from); }

void Node::handle(Rank from, const SubmitValues& audit, Time now) {
  if (Lane* lane = find(audit.lane)) {
    lane->poll(now, false);
    lane->valueChecker().receive(from, audit);
    judge(*lane, now);
  }
}

void Node::handle(Rank /*from*/, const ValuesCleared& cleared, Time /*now*/) {
  if (Lane* lane = find(cleared.lane)) {
    lane->valueChecker().clear(cleared.end);
  }
}

void Node::askToConnect(Lane& lane) {
  const LaneSpec& spec = lane.spec();
  if (!lane.noteConnectRequest()) {
    return;
  }
  if (lane.index() == 0) {
    spread(environment_, Connect{spec.id}, without(spec.members, {self_}));
  } else {
    environment_.send(spec.members.front(), Connect{spec.id});
  }
  environment_.connectBackend(spec.id);
}

void Node::handle(Rank from, const Connect& connect, Time /*now*/) {
  spread(environment_, connect, connect.onward);
  Lane* lane = addressee(connect.lane, from, Connect{connect.lane});
  if (lane != nullptr && lane->index() == 0) {
    askToConnect(*lane);
  } else if (lane != nullptr && lane->noteConnectRequest()) {
    environment_.connectBackend(connect.lane);
  }
}

void Node::attachBoard(Id id, std::shared_ptr<void> memory, std::size_t bytes, Time now) {
  if (Lane* lane = find(id)) {
    if (bytes == lane->agreement().boardBytes()) {
      lane->agreement().attach(std::move(memory));
      lane->poll(now, false);
    }
  } else if (!closed_.contains(id)) {
    earlyBoards_[id] = {std::move(memory), bytes};
  }
}

void Node::peerGone(Rank rank, Time now) {
  departures_.try_emplace(rank, Departure{now, {}});
  unheard_.erase(rank);
  inquiry_.hurry();
}

void Node::poll(Time now) {
  for (auto& [id, lane] : lanes_) {
    lane.poll(now, false);
  }
}

void Node::tick(Time now) {
  poll(now);
  for (Proposal& proposal : std::exchange(proposals_, {})) {
    if (failedGroups_.contains(proposal.verdict.groups.back())) {
      continue;
    }
    if (now >= proposal.deadline) {
      arbitrate(std::move(proposal.verdict), now);
    } else {
      proposals_.push_back(std::move(proposal));
    }
  }
  for (auto& [id, lane] : lanes_) {
    abandonStuckCalls(lane, now);
    judge(lane, now);
    const Departure* gone = departure(lane.valueChecker().judge());
    if (gone != nullptr && now >= gone->at + kJudgeLag && !lane.failure()) {
      lane.valueChecker().clear(lane.nextSeq());
    }
  }
  inquiry_.tick(now);
  advanceAbortBarriers(now);
}

/// Calls from before a fault may finish, but not for ever, and not once a member has gone.
void Node::abandonStuckCalls(Lane& lane, Time now) {
  if (!lane.failure() || now < lane.failedAt() + kLastCallsGrace || !lane.firstUnfinished(false)) {
    return;
  }
  const Ranks& members = lane.spec().members;
  if (now >= lane.failedAt() + lane.spec().timeout ||
      std::ranges::any_of(members, [&](Rank rank) { return departures_.contains(rank); })) {
    lane.fail(lane.failure(), 0, now);
  }
}

std::vector<PendingCall> Node::needs() const {
  std::vector<PendingCall> all;
  for (const auto& [id, lane] : lanes_) {
    for (PendingCall& pending : lane.needs()) {
      all.push_back(std::move(pending));
    }
  }
  return all;
}

StatusPtr Node::status(const Query& query) {
  Status status{.rank = self_,
                .activity = activity_,
                .exiting = exiting_,
                .raised = raised_,
                .cause = cause_};
  const auto asked = [&](Id lane) {
    const auto found = std::ranges::find(query.about, lane, &CallId::lane);
    return found == query.about.end() ? std::nullopt : std::optional(*found);
  };
  for (const auto& [id, lane] : lanes_) {
    LaneStatus& described = status.lanes.emplace_back(lane.status(asked(id), query.history));
    status.busy = status.busy || lane.running();
    for (const CallId& callId : query.about) {  // A lane can have several needs at once.
      if (callId.lane == id && !callId.transfer && !described.call(callId.number)) {
        if (CallPtr call = lane.call(callId)) {
          described.calls.push_back({callId.number, std::move(call)});
        }
      }
    }
  }
  for (const LaneStatus& lane : recentlyClosed_) {
    if (asked(lane.id)) {
      status.lanes.push_back(lane);
    }
  }
  for (const CallId& callId : query.about) {
    if (closed_.contains(callId.lane) && status.lane(callId.lane) == nullptr) {
      status.forgotten.push_back(callId.lane);
    }
  }
  for (const Waiter& waiter : waiters_) {
    if (std::optional<Wait> wait = describeWait(waiter.thread, waiter.callId)) {
      wait->bounded = waiter.bounded;
      status.waits.push_back(std::move(*wait));
    } else {
      status.busy = true;  // Its call has ended, so the thread is about to go on.
    }
  }
  for (const auto& [name, call] : creations_) {
    if (name == query.creation && !status.creation) {
      status.creation = call;
    }
  }
  if (query.threads) {
    status.sample = environment_.sampleThreads();
  }
  environment_.complete(status);
  for (LaneStatus& lane : status.lanes) {
    const auto here = [&](const Wait& wait) { return wait.callId.lane == lane.id; };
    if (!asked(lane.id) &&
        (std::ranges::any_of(status.waits, here) || std::ranges::any_of(status.queue, here))) {
      lane.members = find(lane.id)->spec().members;
    }
  }
  return std::make_shared<const Status>(std::move(status));
}

const Departure* Node::departure(Rank rank) const {
  const auto found = departures_.find(rank);
  return found == departures_.end() ? nullptr : &found->second;
}

}  // namespace checked_nccl
