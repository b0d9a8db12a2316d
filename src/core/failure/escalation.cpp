#include "core/failure/escalation.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/base/check.hpp"
#include "core/base/text.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kFirstRound = 100ms;
/// A GPU is often this far behind its host, or seems to be. Votes in batches can be too.
constexpr Time kFirstQuietRound = 2s;
static_assert(kBatchLull < kFirstQuietRound);
constexpr Time kShortestPause = 50ms;
constexpr Time kLongestPause = 400ms;
constexpr Time kPausePerRank = 50us;  ///< Keeps the asker's load flat in a large group.

/// The first members of a group ask at once. The others stand by, in case those are the problem.
constexpr std::size_t kEagerMembers = 8;
constexpr Time kStandBy = 300ms;

Time standBy(std::size_t index) {
  return kStandBy * static_cast<int>(std::bit_width(index / kEagerMembers));
}

/// What it takes to send and read one tensor's description, with room for a busy host.
constexpr Time kSilencePerTensor = 10us;
constexpr Time kLongestSilence = 30s;

/// In a large lane, all who kept a rank's final status may have left too. Unless a holder is there
/// to show that some rank had none, those that died are taken to have left like those.
void presumeFinalStatuses(Snapshot& snapshot) {
  const auto stays = [&](Rank rank) {
    return snapshot.presence(rank) != Presence::Left && snapshot.presence(rank) != Presence::Died;
  };
  Ranks died;
  for (const auto& [id, members] : snapshot.lanes) {
    for (const Rank rank : *members) {
      if (snapshot.presence(rank) == Presence::Died) {
        if (std::ranges::any_of(holdersOf(*members, rank), stays)) {
          return;
        }
        died.push_back(rank);
      }
    }
  }
  for (const Rank rank : died) {
    snapshot.ranks[rank] = {Presence::Left,
                            std::make_shared<const Status>(Status{.rank = rank, .exiting = true})};
  }
}

}  // namespace

void Escalation::tick(Time now) {
  std::vector<PendingCall> calls = lanes_.pendingCalls();
  std::set<CallId> open;
  for (const PendingCall& pending : calls) {
    open.insert(pending.callId);
  }
  std::erase_if(states_, [&](const auto& entry) { return !open.contains(entry.first); });
  stalls_.tick(open, now);
  advance(now);
  std::erase_if(calls, [&](const PendingCall& pending) { return !due(pending, now); });
  if (calls.empty()) {
    implicated_.clear();
  } else if (!round_.running() && now >= nextRound_) {
    beginRound(calls, now);
  }
}

bool Escalation::due(const PendingCall& pending, Time now) {
  const Lane* lane = lanes_.find(pending.callId.lane);
  if (lane == nullptr) {
    return false;
  }
  const Time waited = now - pending.since;
  const auto isGone = [&](Rank member) { return peers_.died(member); };
  const bool votesLost = pending.finished && !peers_.departures().empty() &&
                         std::ranges::any_of(lane->spec().members, isGone);
  const bool urgent = votesLost || pending.rejected || pending.broken || pending.warning ||
                      waited >= pending.timeout;
  const Time delay =
      pending.callId.p2p || pending.broken ? Time{} : standBy(lane->collectives().index());
  const bool usual =
      (pending.started() && pending.call->onGpu) || (pending.finished && !lane->closing());
  const Time first =
      usual && peers_.departures().empty() && !lane->doom().report ? kFirstQuietRound : kFirstRound;
  if (waited < delay + (urgent ? Time{} : first)) {
    return false;
  }
  const auto [found, fresh] = states_.try_emplace(pending.callId);
  StuckState& record = found->second;
  if (fresh || (urgent && !record.urgent)) {
    checkSoon();
  }
  record.urgent = urgent;
  const bool deferred =
      now < record.deferredUntil && !pending.broken && waited < pending.timeout + delay;
  return !record.reported && !deferred;
}

void Escalation::noteQuery(Rank asker, const StatusQuery& query, Time now) {
  for (const CallId& callId : query.about) {
    const Lane* lane = lanes_.find(callId.lane);
    if (lane == nullptr || callId.p2p) {
      continue;
    }
    const Ranks& members = lane->spec().members;
    const Time own = standBy(lane->collectives().index());
    const auto place =
        static_cast<std::size_t>(std::ranges::find(members, asker) - members.begin());
    if (own > Time{} && std::pair(standBy(place), asker) < std::pair(own, peers_.self())) {
      const auto size = static_cast<long>(members.size());
      states_[callId].deferredUntil = now + kLongestPause + kSilence + kPausePerRank * size + own;
    }
  }
}

void Escalation::beginRound(const std::vector<PendingCall>& calls, Time now) {
  std::set<Rank> scope = implicated_;
  std::set<Rank> direct;
  StatusQuery query;
  Time pause = kLongestPause;
  std::size_t tensors = 0;
  std::set<Id> lanesWithP2ps;
  asked_.clear();
  lanes_.flushVotes(now);
  for (const PendingCall& pending : calls) {
    const LaneSpec& lane = lanes_.find(pending.callId.lane)->spec();
    StuckState& record = states_[pending.callId];
    if (pending.broken) {
      record.brokenSince = record.brokenSince.value_or(now);
    }
    const Time waited = now - pending.since;
    const bool creating = pending.call->op == Op::NewGroup;
    const bool membersInDoubt = creating && (pending.rejected || record.evidenceSince);
    const Ranks ranks = membersInDoubt     ? peers_.known()
                        : pending.linkLost ? lane.members
                                           : neededRanks(lane, pending);
    scope.insert(ranks.begin(), ranks.end());
    if (pending.callId.p2p) {
      // Their answers must follow their offers, on the same connection.
      direct.insert(ranks.begin(), ranks.end());
      if (peers_.died(pending.peer)) {
        const Ranks holders = holdersOf(lane.members, pending.peer);
        scope.insert(holders.begin(), holders.end());
      }
    }
    asked_.insert(pending.callId);
    // An answer is the same for all the sends and recvs of a lane.
    if (!pending.callId.p2p || lanesWithP2ps.insert(lane.id).second) {
      query.about.push_back(pending.callId);
      tensors += pending.call->tensors.size() + pending.call->form.whole.size();
    }
    query.creation = creating ? lane.creation : query.creation;
    const bool ending = waited + kSampleLead >= pending.timeout;
    const Stalls::Said said = stalls_.said(pending.callId);
    const bool stalling =
        !said.stall && waited + kSampleLead >= stall_ && now + kSampleLead >= said.quietUntil;
    // An early look shows later whether a thread has been in one wait for its GPU all along.
    const Time firstLook = std::min<Time>(3s, pending.timeout / 4);
    const bool early =
        pending.call->onGpu && waited >= firstLook && waited < firstLook + kLingering;
    query.threads = query.threads || early || ending || stalling || record.wantsThreads;
    query.history = query.history || ending || pending.warning || record.urgent ||
                    record.evidenceSince || record.wantsThreads;
    pause = std::min({pause, waited / 2, pending.timeout - waited});
  }
  nextRound_ =
      now + std::max(pause, kShortestPause) + kPausePerRank * static_cast<long>(scope.size());
  const std::size_t load = query.history && tensors > kLongList ? tensors * scope.size() : 0;
  const Time silence =
      std::min(kSilence + kSilencePerTensor * static_cast<long>(load), kLongestSilence);
  round_.begin(std::move(query), std::move(scope), direct, silence, now);
  advance(now);
}

void Escalation::advance(Time now) {
  std::optional<StatusRound::Result> result = round_.advance(now);
  if (!result || peers_.hasLeft()) {  // The ranks that stay pick their coordinator without it.
    return;
  }
  noteLanes(result->snapshot);
  if (!result->complete) {
    RARE_BRANCH("a rank is found gone during a round");
    checkSoon();
    return;
  }
  presumeFinalStatuses(result->snapshot);
  for (const CallId& id : connectingRanks(result->snapshot).empty() ? std::set<CallId>{} : asked_) {
    if (Lane* lane = lanes_.find(id.lane)) {
      lane->noteConnecting(now + kLongestPause + kSilence);
    }
  }
  for (const PendingCall& pending : lanes_.pendingCalls()) {
    const Lane* lane = lanes_.find(pending.callId.lane);
    if (asked_.contains(pending.callId) && (pending.warning || !lane->failed())) {
      assess({result->snapshot, lane->spec(), pending}, result->query, now);
    }
  }
}

/// Adds the members of the lanes in which ranks wait. The next round asks those too.
void Escalation::noteLanes(Snapshot& snapshot) {
  const auto note = [&](const Status& status, const Wait& wait) {
    const Id id = wait.callId.lane;
    const Lane* own = lanes_.find(id);
    const LaneStatus* theirs = status.lane(id);
    if (snapshot.lanes.contains(id) || (own == nullptr && theirs == nullptr)) {
      return;
    }
    snapshot.lanes[id] = own != nullptr ? &own->spec().members : &theirs->members;
    for (const Rank member : snapshot.members(id)) {
      if (!snapshot.ranks.contains(member) && peers_.knows(member)) {
        implicated_.insert(member);
      }
    }
  };
  for (const auto& [rank, entry] : snapshot.ranks) {
    if (entry.presence == Presence::Answered) {
      for (const auto waits : {&Status::waits, &Status::futures}) {
        for (const Wait& wait : *entry.status.*waits) {
          note(*entry.status, wait);
        }
      }
      for (const Wait& wait : entry.status->queue) {
        note(*entry.status, entry.status->headOf(wait, false));
      }
    }
  }
  for (const PendingCall& pending : lanes_.pendingCalls()) {
    snapshot.lanes[pending.callId.lane] = &lanes_.find(pending.callId.lane)->spec().members;
  }
}

}  // namespace checked_nccl
