#include "core/failure/inquiry.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/text.hpp"
#include "core/node.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kFirstRound = 100ms;
constexpr Time kFirstGpuRound = 2s;  ///< A GPU is often this far behind its host, or seems to be.
constexpr Time kShortestPause = 50ms;
constexpr Time kLongestPause = 400ms;
constexpr Time kPausePerRank = 50us;  ///< Keeps the asker's load flat in a large group.
constexpr Time kSilence = 500ms;      ///< A rank that takes longer to answer counts as silent.
constexpr Time kRelayLag = 100ms;     ///< With no answers for this long, a relay is taken as lost.
constexpr Time kFarewellLag = 100ms;  ///< A farewell can trail the news that its sender is gone.

/// The first members of a group ask at once. The others stand by, in case those are the problem.
constexpr std::size_t kEagerMembers = 8;
constexpr Time kStandBy = 300ms;

Time standBy(std::size_t index) {
  return kStandBy * static_cast<int>(std::bit_width(index / kEagerMembers));
}

}  // namespace

Ranks Inquiry::neededRanks(const LaneSpec& lane, const PendingCall& pending) {
  return pending.callId.transfer && pending.peer != kAnyRank ? Ranks{pending.peer} : lane.members;
}

void Inquiry::tick(Time now) {
  std::vector<PendingCall> needs = node_.needs();
  closeCases(needs, now);
  advance(now);
  std::erase_if(needs, [&](const PendingCall& pending) { return !due(pending, now); });
  if (needs.empty()) {
    implicated_.clear();
  } else if (!round_ && now >= nextRound_) {
    begin(needs, now);
  }
}

void Inquiry::closeCases(const std::vector<PendingCall>& needs, Time now) {
  std::set<CallId> open;
  for (const PendingCall& pending : needs) {
    open.insert(pending.callId);
  }
  std::erase_if(cases_, [&](const auto& entry) {
    const auto& [callId, record] = entry;
    if (open.contains(callId)) {
      return false;
    }
    const Lane* lane = node_.find(callId.lane);
    if ((record.stallNoticed || record.lossNoticed) && (lane == nullptr || !lane->failure())) {
      environment_.notice(printable(cat("checked_nccl: notice withdrawn: ", record.name,
                                        " went ahead after ", seconds(now - record.since))));
    }
    return true;
  });
}

bool Inquiry::due(const PendingCall& pending, Time now) {
  const Lane* lane = node_.find(pending.callId.lane);
  if (lane == nullptr) {
    return false;
  }
  const Time waited = now - pending.since;
  const bool urgent =
      pending.ruledOut || pending.broken || pending.warning || waited >= pending.timeout;
  const Time delay = pending.callId.transfer || pending.broken ? Time{} : standBy(lane->index());
  const bool onGpu = pending.matched && pending.call->onGpu && !node_.anyDeparture();
  if (waited < delay + (urgent ? Time{} : onGpu ? kFirstGpuRound : kFirstRound)) {
    return false;
  }
  const auto [found, fresh] = cases_.try_emplace(pending.callId);
  Case& record = found->second;
  if (fresh || (urgent && !record.urgent)) {
    hurry();
  }
  record.urgent = urgent;
  const bool deferred =
      now < record.deferredUntil && !pending.broken && waited < pending.timeout + delay;
  return !record.concluded && !deferred;
}

void Inquiry::noteQuery(Rank from, const Query& query, Time now) {
  for (const CallId& callId : query.about) {
    const Lane* lane = node_.find(callId.lane);
    if (lane == nullptr || callId.transfer) {
      continue;
    }
    const Ranks& members = lane->spec().members;
    const Time own = standBy(lane->index());
    const auto asker = static_cast<std::size_t>(std::ranges::find(members, from) - members.begin());
    if (own > Time{} && std::pair(standBy(asker), from) < std::pair(own, node_.self())) {
      const auto size = static_cast<long>(members.size());
      cases_[callId].deferredUntil = now + kLongestPause + kSilence + kPausePerRank * size + own;
    }
  }
}

void Inquiry::begin(const std::vector<PendingCall>& needs, Time now) {
  Round round{.query = {.round = ++rounds_}, .scope = implicated_};
  std::set<Rank> direct;
  Query& query = round.query;
  Time pause = kLongestPause;
  for (const PendingCall& pending : needs) {
    const LaneSpec& lane = node_.find(pending.callId.lane)->spec();
    const Case& record = cases_[pending.callId];
    const Time waited = now - pending.since;
    const bool creating = pending.call->op == Op::NewGroup;
    const Ranks ranks =
        creating && pending.ruledOut ? node_.knownRanks() : neededRanks(lane, pending);
    round.scope.insert(ranks.begin(), ranks.end());
    if (pending.callId
            .transfer) {  // Their answers must follow their offers, on the same connection.
      direct.insert(ranks.begin(), ranks.end());
    }
    query.about.push_back(pending.callId);
    query.creation = creating ? lane.creation : query.creation;
    const bool ending = waited + kSampleLead >= pending.timeout;
    const bool stalling = !record.stallNoticed && waited + kSampleLead >= node_.options().stall;
    query.threads = query.threads || ending || stalling || record.wantsThreads;
    query.history =
        query.history || ending || record.urgent || record.evidenceSince || record.wantsThreads;
    pause = std::min({pause, waited / 2, pending.timeout - waited});
  }
  round.scope.erase(node_.self());
  nextRound_ =
      now + std::max(pause, kShortestPause) + kPausePerRank * static_cast<long>(round.scope.size());
  for (const Rank rank : round.scope) {
    if (const Departure* gone = node_.departure(rank); gone != nullptr && !gone->farewell) {
      query.vanished.push_back(rank);
    }
  }
  for (const Rank rank : round.scope) {
    if (node_.departure(rank) != nullptr || unanswered_.contains(rank)) {
      continue;
    }
    if (direct.contains(rank)) {
      unanswered_.emplace(rank, now);
      environment_.send(rank, query);
    } else {
      round.relayed.push_back(rank);
    }
  }
  round_ = std::move(round);
  askThroughOthers(now);
  advance(now);
}

/// A dead or frozen relay loses the answers of all behind it. Each try asks more ranks directly.
void Inquiry::askThroughOthers(Time now) {
  Round& round = *round_;
  std::erase_if(round.relayed, [&](Rank rank) {
    return round.answers.contains(rank) || node_.departure(rank) != nullptr;
  });
  round.width = std::max(kSpreadWidth, 2 * round.width);
  round.heard = now;
  const Ranks heads = spread(environment_, round.query, round.relayed, round.width);
  for (const Rank head : heads) {
    unanswered_.emplace(head, now);
  }
  round.relayed = without(round.relayed, heads);
}

void Inquiry::receive(Rank from, const Reply& reply, Time now) {
  unanswered_.erase(from);
  if (!round_ || !round_->scope.contains(from)) {
    return;
  }
  if (reply.round == round_->query.round) {
    round_->answers[from] = reply.status;
    round_->heard = now;
    if (round_->answers.size() + round_->query.vanished.size() >= round_->scope.size()) {
      advance(now);
    }
  } else if (!round_->answers.contains(from)) {  // It has woken up, and has missed this round.
    unanswered_[from] = now;
    environment_.send(from, round_->query);
  }
}

std::optional<Snapshot> Inquiry::snapshot(const Round& round, Time now) const {
  Snapshot snapshot{.self = node_.self()};
  for (const Rank rank : round.scope) {
    const Departure* gone = node_.departure(rank);
    const auto answer = round.answers.find(rank);
    const auto asked = unanswered_.find(rank);
    if (gone != nullptr && gone->farewell) {
      snapshot.ranks[rank] = {Presence::Left, gone->farewell};
    } else if (gone != nullptr) {
      if (now < gone->at + kFarewellLag) {
        return std::nullopt;
      }
      snapshot.ranks[rank] = {Presence::Vanished};
    } else if (answer != round.answers.end()) {
      snapshot.ranks[rank] = {Presence::Answered, answer->second};
    } else if (now < (asked != unanswered_.end() ? asked->second : round.heard) + kSilence) {
      return std::nullopt;
    } else {
      snapshot.ranks[rank] = {environment_.reachable(rank) ? Presence::Frozen
                                                           : Presence::Unreachable};
    }
  }
  snapshot.ranks[node_.self()] = {Presence::Answered, node_.status(round.query)};
  return snapshot;
}

void Inquiry::advance(Time now) {
  if (!round_) {
    return;
  }
  if (!round_->relayed.empty() && now >= round_->heard + kRelayLag) {
    askThroughOthers(now);
  }
  std::optional<Snapshot> found = snapshot(*round_, now);
  if (!found) {
    return;
  }
  const Query query = std::move(round_->query);
  round_.reset();

  std::map<Rank, std::uint64_t> activities;
  bool complete = true;
  for (auto& [rank, entry] : found->ranks) {
    // Another rank may hold the farewell of one that was found gone during this round.
    complete = complete && (entry.presence != Presence::Vanished || contains(query.vanished, rank));
    if (entry.presence != Presence::Answered) {
      continue;
    }
    const auto before = activities_.find(rank);
    entry.steady = before != activities_.end() && before->second == entry.status->activity;
    activities[rank] = entry.status->activity;
  }
  noteLanes(*found);
  activities_ = std::move(activities);
  if (!complete) {
    hurry();
    return;
  }
  for (const PendingCall& pending : node_.needs()) {
    const Lane* lane = node_.find(pending.callId.lane);
    if (std::ranges::count(query.about, pending.callId) != 0 &&
        (pending.warning || !lane->failure())) {
      weigh({*found, lane->spec(), pending, node_.options().sites}, query, now);
    }
  }
}

void Inquiry::noteLanes(Snapshot& snapshot) {
  const auto note = [&](const Status& status, const Wait& wait) {
    const Id id = wait.callId.lane;
    const Lane* own = node_.find(id);
    const LaneStatus* theirs = status.lane(id);
    if (snapshot.lanes.contains(id) || (own == nullptr && theirs == nullptr)) {
      return;
    }
    snapshot.lanes[id] = own != nullptr ? &own->spec().members : &theirs->members;
    for (const Rank member : snapshot.members(id)) {
      if (!snapshot.ranks.contains(member) && node_.knows(member)) {
        implicated_.insert(member);
      }
    }
  };
  for (const auto& [rank, entry] : snapshot.ranks) {
    if (entry.presence == Presence::Answered) {
      for (const Wait& wait : entry.status->waits) {
        note(*entry.status, wait);
      }
      if (!entry.status->queue.empty()) {
        note(*entry.status, entry.status->queue.front());
      }
    }
  }
  for (const PendingCall& pending : node_.needs()) {
    snapshot.lanes[pending.callId.lane] = &node_.find(pending.callId.lane)->spec().members;
  }
}

}  // namespace checked_nccl
