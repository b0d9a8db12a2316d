#include "core/node.hpp"

#include <algorithm>
#include <utility>

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostClosedKept = 16;
constexpr std::size_t kMostCreationsKept = 256;
constexpr std::size_t kMostFarewells = 64;
constexpr Time kArbiterDeadline = 500ms;
constexpr Time kLastCallsGrace = 1s;

bool isTransfer(const Call& call) { return call.op == Op::Send || call.op == Op::Recv; }

}  // namespace

void Node::meet(Rank rank) {
  if (!acquaintances_.insert(rank).second) {
    departures_.erase(rank);
  }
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

Ticket Node::nextTicket(Lane& lane, const Call& call) {
  const bool transfer = isTransfer(call);
  return {lane.spec().id, transfer ? lane.mailbox().nextNumber() : lane.nextSeq(), transfer};
}

void Node::post(Lane& lane, CallPtr call, Time now, std::optional<Time> timeout) {
  ++activity_;
  if (!exiting_) {  // The program has got over whatever went wrong before.
    cause_.reset();
    raised_.reset();
  }
  if (!isTransfer(*call)) {
    lane.post(std::move(call), now, timeout);
  } else if (const auto misfit = lane.mailbox().post(std::move(call))) {
    reportMisfit(lane, *misfit, now);
  }
}

void Node::finish(const Ticket& ticket, Time now) {
  ++activity_;
  if (Lane* lane = find(ticket.lane)) {
    lane->finish(ticket, now);
  }
}

void Node::release(const Ticket& ticket, Time now) {
  finish(ticket, now);
  environment_.ended(ticket, nullptr);
}

std::uint64_t Node::beginWait(std::int64_t thread, const Ticket& ticket, bool bounded, Time now) {
  Lane* lane = find(ticket.lane);
  if (lane != nullptr && ticket.transfer && lane->closing()) {
    bounded = true;  // A closing lane gives up a send that would deadlock it.
  } else if (lane != nullptr && ticket.transfer && lane->call(ticket)) {
    lane->markWaited(ticket.number, now);
  }
  waiters_[++activity_] = {thread, ticket, bounded};
  return activity_;
}

void Node::endWait(std::uint64_t handle) {
  ++activity_;
  const Ticket ticket = waiters_.extract(handle).mapped().ticket;
  if (Lane* lane = find(ticket.lane); lane != nullptr && ticket.transfer) {
    lane->markWaited(ticket.number, std::nullopt);
  }
}

std::optional<Wait> Node::describeWait(std::int64_t thread, const Ticket& ticket) {
  const Lane* lane = find(ticket.lane);
  CallPtr call = lane != nullptr && !lane->failure() ? lane->call(ticket) : nullptr;
  if (!call) {
    return std::nullopt;
  }
  return Wait{.thread = thread,
              .ticket = ticket,
              .call = std::move(call),
              .members = lane->spec().members,
              .matched = lane->isMatched(ticket)};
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
  LaneStatus& status = recentlyClosed_.emplace_back(lane.status(Ticket{id, lane.nextSeq()}, true));
  status.closing = true;
  status.open.clear();
  status.finishedBy.clear();
  closed_.insert(id);
}

void Node::sayFarewell() {
  // The nearest ranks keep the farewell, and pass it to any other that misses this one later.
  Ranks ranks = acquaintances();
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

void Node::handle(Rank from, const Tally& tally, Time now) {
  if (Lane* lane = addressee(tally.lane, from, tally)) {
    lane->agreement().receive(from, tally);
    lane->poll(now, true);
  }
}

void Node::handle(Rank from, const Offer& offer, Time now) {
  correspondents_.insert(from);
  Lane* lane = addressee(offer.lane, from, offer);
  if (lane == nullptr || lane->failure()) {
    return;
  }
  ++activity_;
  if (const auto misfit = lane->mailbox().receive(from, offer)) {
    reportMisfit(*lane, *misfit, now);
  }
}

void Node::handle(Rank from, const Accept& accept, Time /*now*/) {
  if (Lane* lane = find(accept.lane)) {
    ++activity_;
    lane->mailbox().receive(from, accept);
  }
}

void Node::handle(Rank from, const Query& query, Time now) {
  poll(now);
  inquiry_.noteQuery(from, query, now);
  Reply reply{query.round, status(query), {}};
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

void Node::handle(Rank from, const Reply& reply, Time now) {
  for (const StatusPtr& farewell : reply.farewells) {
    departures_.try_emplace(farewell->rank, Departure{now, {}}).first->second.farewell = farewell;
  }
  poll(now);
  inquiry_.receive(from, reply, now);
}

void Node::handle(Rank /*from*/, const Verdict& verdict, Time now) {
  if (verdict.audience.empty()) {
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

void Node::attachBoard(Id id, std::shared_ptr<void> memory, std::size_t bytes, Time now) {
  if (Lane* lane = find(id)) {
    if (bytes == lane->agreement().boardBytes()) {
      lane->agreement().attach(std::move(memory));
      lane->poll(now, true);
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
    lane.poll(now, true);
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
  }
  inquiry_.tick(now);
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

std::vector<Need> Node::needs() const {
  std::vector<Need> all;
  for (const auto& [id, lane] : lanes_) {
    for (Need& need : lane.needs()) {
      all.push_back(std::move(need));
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
    const auto found = std::ranges::find(query.about, lane, &Ticket::lane);
    return found == query.about.end() ? std::nullopt : std::optional(*found);
  };
  for (const auto& [id, lane] : lanes_) {
    LaneStatus& described = status.lanes.emplace_back(lane.status(asked(id), query.history));
    status.busy = status.busy || lane.running();
    for (const Ticket& ticket : query.about) {  // A lane can have several needs at once.
      if (ticket.lane == id && !ticket.transfer && !described.call(ticket.number)) {
        if (CallPtr call = lane.call(ticket)) {
          described.calls.push_back({ticket.number, std::move(call)});
        }
      }
    }
  }
  for (const LaneStatus& lane : recentlyClosed_) {
    if (asked(lane.id)) {
      status.lanes.push_back(lane);
    }
  }
  for (const Ticket& ticket : query.about) {
    if (closed_.contains(ticket.lane) && status.lane(ticket.lane) == nullptr) {
      status.forgotten.push_back(ticket.lane);
    }
  }
  for (const auto& [handle, waiter] : waiters_) {
    if (std::optional<Wait> wait = describeWait(waiter.thread, waiter.ticket)) {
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
  return std::make_shared<const Status>(std::move(status));
}

const Departure* Node::departure(Rank rank) const {
  const auto found = departures_.find(rank);
  return found == departures_.end() ? nullptr : &found->second;
}

void Node::reportMisfit(Lane& lane, const Mailbox::Misfit& misfit, Time now) {
  const LaneSpec& spec = lane.spec();
  const Ranks audience = sorted(spec.members);
  const auto arbiter = std::ranges::find_if(audience, [&](Rank r) { return !departure(r); });
  const Need need{.ticket = {spec.id, misfit.recvNumber, true}, .call = misfit.recv};
  const StatusPtr own = status({.about = {need.ticket}, .history = true});
  const Census census{self_, {{self_, {Presence::Answered, own}}}};
  Finding finding = describeMisfit(spec, self_, misfit);
  addHistory({census, spec, need, options_.sites}, finding);
  propose({render(finding, environment_.random()), {spec.group}, need.ticket, audience}, *arbiter,
          now);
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
  for (const Rank rank : std::exchange(verdict.audience, {})) {
    if (rank != self_ && acquainted(rank) && !departures_.contains(rank)) {
      environment_.send(rank, verdict);
    }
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
