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

/// The longest that an inner error waits for its cause.
constexpr Time kBrokenHold = std::chrono::seconds(1);
constexpr Time kLinkHold = std::chrono::seconds(4);

std::string after(Time timeout, const char* only = "") {
  return timeout > kForever / 2 ? "only at a timeout, and none is in force"
                                : cat(only, "after ", seconds(timeout));
}

/// Whether every rank that answered has also said where its threads are.
bool sampled(const Snapshot& snapshot) {
  return std::ranges::all_of(snapshot.ranks, [](const auto& entry) {
    return entry.second.presence != Presence::Answered || entry.second.status->sample;
  });
}

/// Whether another round may find that a suspect is only held up itself: it has not been asked yet,
/// is in a call that nobody was seen to block, or has an error that it is likely to leave with.
bool mayPass(const Snapshot& snapshot, const Ranks& suspects) {
  return std::ranges::any_of(suspects, [&](Rank rank) {
    const Status* status = snapshot.status(rank);
    return snapshot.presence(rank) == Presence::Unasked ||
           (status != nullptr &&
            (status->hasError() || !status->waits.empty() || !status->queue.empty()));
  });
}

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
    query.threads = query.threads || ending || stalling || record.wantsThreads;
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
      for (const Wait& wait : entry.status->oldestLaunch()) {
        note(*entry.status, wait);
      }
    }
  }
  for (const PendingCall& pending : lanes_.pendingCalls()) {
    snapshot.lanes[pending.callId.lane] = &lanes_.find(pending.callId.lane)->spec().members;
  }
}

void Escalation::assess(const StuckCall& stuck, const StatusQuery& query, Time now) {
  const PendingCall& pending = stuck.pending;
  StuckState& record = states_[pending.callId];
  if (pending.warning) {
    if (!query.history) {
      return;
    }
    if (auto diagnosis = pending.warning == Kind::Misuse ? diagnoseSharedSlots(stuck)
                                                         : diagnoseSites(stuck, true)) {
      report(stuck, std::move(*diagnosis), now);
    }
    lanes_.find(pending.callId.lane)->dropWarning(pending.callId.number);
  } else if (auto diagnosis = diagnoseFault(stuck)) {
    assessFault(stuck, std::move(*diagnosis), query, now);
  } else {
    record.evidenceSince.reset();
    pending.finished ? assessMissingVotes(stuck, query, now) : assessWait(stuck, query, now);
  }
}

/// A predicted call has run to its end, and no fault is known. Only a leaving rank waits for it.
void Escalation::assessMissingVotes(const StuckCall& stuck, const StatusQuery& query, Time now) {
  const Snapshot& snapshot = stuck.snapshot;
  Lane& lane = *lanes_.find(stuck.lane.id);
  const Ranks gone = where(stuck.lane.members, [&](Rank member) {
    const LaneStatus* theirs = snapshot.lane(member, stuck.lane.id);
    return snapshot.departed(member, stuck.lane.id) &&
           (snapshot.presence(member) != Presence::Answered || theirs == nullptr ||
            theirs->stage == LaneStatus::Stage::Closed);
  });
  if (!gone.empty()) {
    RARE_BRANCH("a member has gone with the votes on calls that have finished");
    lane.stopWaitingFor(gone.front());
  } else if (lane.closing()) {
    assessWait(stuck, query, now);
  }
}

void Escalation::assessFault(const StuckCall& stuck, Diagnosis diagnosis, const StatusQuery& query,
                             Time now) {
  StuckState& record = states_[stuck.pending.callId];
  const Time since = record.evidenceSince.value_or(now);
  record.evidenceSince = since;
  if (stuck.pending.droppable) {
    endWithoutReport(stuck.pending.callId, now);
  } else if (!diagnosis.known && bearsWith(stuck, diagnosis.finding, now)) {
    return;
  } else if (diagnosis.known || (query.history && now >= since + diagnosis.maxWait)) {
    report(stuck, std::move(diagnosis), now);
  } else {
    nextRound_ = std::min(nextRound_, now + diagnosis.maxWait / 8);
    // NCCL may notice the loss too, and torch then ends the process before the report is due.
    if (stuck.pending.call->onGpu && stuck.pending.started() &&
        diagnosis.finding.kind == Kind::RankLost) {
      stalls_.ofLoss(stuck, diagnosis.finding);
    }
  }
}

/// A message will never come, since its sender has left in good order. That is no fault yet if the
/// program only polls for it, or listens for it in the background.
bool Escalation::bearsWith(const StuckCall& stuck, Finding& finding, Time now) {
  const PendingCall& pending = stuck.pending;
  if (finding.kind != Kind::Skipped || !pending.callId.p2p || pending.matched ||
      pending.call->onGpu) {
    return false;
  }
  StuckState& record = states_[pending.callId];
  const Time waited = now - pending.since;
  const Time limit =
      pending.polled ? std::min(pending.timeout, stuck.lane.timeout) : pending.timeout;
  const std::optional<ThreadSample>& sample = stuck.snapshot.status(peers_.self())->sample;
  record.wantsThreads = true;
  if (!pending.polled && pending.call->op == Op::Recv && (!sample || sample->holdsGil)) {
    record.unsampledSince = record.unsampledSince.value_or(now);
    const bool soon = now < *record.unsampledSince + kSampleLead;
    nextRound_ = soon ? Time{} : nextRound_;
    // Where only the main thread is known, a recv on any other may be a daemon's.
    const Status& own = *stuck.snapshot.status(peers_.self());
    return soon || (sample && waited < limit &&
                    std::ranges::count(own.waits, sample->threads.at(0).id, &Wait::thread) == 0);
  }
  record.unsampledSince.reset();
  if (pending.polled ? waited >= limit : !isBackgroundRecv(stuck)) {
    return false;
  }
  if (waited >= limit) {  // Gloo too would raise in that thread alone.
    endWithoutReport(pending.callId, now);
  } else if (waited >= stall_ && !stalls_.said(pending.callId).stall) {
    finding.outcome = cat(
        "The program may not need the message, so ",
        pending.polled ? stuck.lane.policy.timeoutBecomes() : "its daemon thread gets an error ",
        after(limit), ".");
    stalls_.ofStall(stuck, finding, now);
  }
  return true;
}

/// Only a round that began after the backend's error shows that the peers have outlived it.
void Escalation::assessBroken(const StuckCall& stuck, Time now) {
  const PendingCall& pending = stuck.pending;
  std::optional<Diagnosis> link = diagnoseLink(stuck);
  // Any member's end breaks NCCL for all calls, and one that needs it gets the better report.
  const bool allHeard =
      link ? std::ranges::all_of(stuck.lane.members,
                                 [&](Rank rank) {
                                   return stuck.snapshot.presence(rank) == Presence::Answered &&
                                          !stuck.snapshot.departed(rank, stuck.lane.id);
                                 })
           : std::ranges::all_of(neededRanks(stuck.lane, pending),
                                 [&](Rank rank) { return stuck.snapshot.status(rank) != nullptr; });
  const std::optional<Time>& since = states_[pending.callId].brokenSince;
  if (!since || (!allHeard && now < *since + (link ? kLinkHold : kBrokenHold))) {
    return;
  }
  if (link) {
    RARE_BRANCH("NCCL loses a connection, and its kernel would spin for ever");
    report(stuck, std::move(*link), now);
  } else {
    RARE_BRANCH("an inner error has no other cause, and goes to the program");
    endWithoutReport(pending.callId, now);
  }
}

void Escalation::assessWait(const StuckCall& stuck, const StatusQuery& query, Time now) {
  const PendingCall& pending = stuck.pending;
  const Time waited = now - pending.since;
  const bool expired = waited >= pending.timeout;
  StuckState& record = states_[pending.callId];
  if (pending.broken && !expired) {
    return assessBroken(stuck, now);
  }

  // Waiting to deliver a message that nobody has asked for must not become a fault itself.
  if (pending.droppable && !pending.matched) {
    if (expired || waitsForAsker(stuck.snapshot, pending.peer)) {
      RARE_BRANCH("a leaving rank gives up a send");
      endWithoutReport(pending.callId, now);
    }
    return;
  }

  const auto ready = [&](Time deadline) {
    return query.threads && waited >= deadline &&
           (sampled(stuck.snapshot) || waited >= deadline + kSampleLead);
  };
  const bool timedOut = query.history && ready(pending.timeout);
  std::optional<Cycle> cycle = diagnoseCycle(stuck);
  // Programs poll and listen for messages while they are at other work.
  if (cycle && !expired && waited < stall_ &&
      (cycle->proof == Proof::Polling || isBackgroundRecv(stuck))) {
    cycle.reset();
  } else if (!cycle) {
    cycle = diagnoseQueues(stuck);
    // Until a stall, one that is not proven is most likely a host that has other work to do first.
    if (cycle && cycle->proof == Proof::Gpu && !expired && waited < stall_) {
      cycle.reset();
    }
  }
  if (!cycle) {
    record.cycleSince.reset();
    record.wantsThreads = false;
    if (timedOut) {
      Diagnosis late = diagnoseLateness(stuck, pending.timeout);
      // Short enough to stay ahead of NCCL's watchdog.
      const Time grace = std::min(kSampleLead, pending.timeout / 2);
      if (!late.known && !pending.broken && waited < pending.timeout + grace &&
          mayPass(stuck.snapshot, late.finding.suspects.empty() && pending.call->onGpu
                                      ? neededRanks(stuck.lane, pending)
                                      : late.finding.suspects)) {
        RARE_BRANCH("a timeout asks again, since its suspect may be held up itself");
        return;
      }
      // A running operation that nobody holds up may just be long. Gloo decides that, but
      // NCCL's watchdog would end the process with no word of where the call is from.
      if (!pending.matched || pending.broken || pending.call->onGpu ||
          !late.finding.suspects.empty()) {
        report(stuck, std::move(late), now);
      }
    } else if (!stalls_.said(pending.callId).stall && !expired && ready(stall_)) {
      Finding finding = diagnoseLateness(stuck, waited).finding;
      addCause(stuck, finding);
      finding.helps.clear();
      finding.outcome =
          cat("Still waiting; ", stuck.lane.policy.timeoutBecomes(), after(pending.timeout), ".");
      stalls_.ofStall(stuck, finding, now);
    }
    return;
  }
  assessCycle(stuck, std::move(*cycle),
              timedOut || (pending.polled && waited >= stuck.lane.timeout), now);
}

void Escalation::assessCycle(const StuckCall& stuck, Cycle cycle, bool timedOut, Time now) {
  const PendingCall& pending = stuck.pending;
  const Time waited = now - pending.since;
  StuckState& record = states_[pending.callId];
  const Time since = record.cycleSince.value_or(now);
  record.cycleSince = since;
  record.wantsThreads = true;
  Finding& finding = cycle.diagnosis.finding;
  const bool patient = cycle.proof == Proof::IdleThreads;
  const bool threads = cycle.proof < Proof::Polling;
  if (cycle.proof == Proof::Certain || timedOut || (patient && waited >= stall_)) {
    noteDoubt(cycle, waited);
    report(stuck, std::move(cycle.diagnosis), now);
  } else if (!stalls_.said(pending.callId).cycle && (!threads || sampled(stuck.snapshot)) &&
             now >= since + kSampleLead) {
    const Time limit = patient ? stall_ : pending.polled ? stuck.lane.timeout : kForever;
    finding.outcome = cat(threads ? "Another thread or a callback" : "These ranks",
                          " may still break the cycle, so ", stuck.lane.policy.timeoutBecomes(),
                          after(std::min(pending.timeout, limit), "only "), ".");
    addCause(stuck, finding);
    stalls_.ofCycle(stuck, finding, now);
  }
}

void Escalation::report(const StuckCall& stuck, Diagnosis diagnosis, Time now) {
  if (!stuck.pending.warning) {  // The call may still be running, and fail.
    states_[stuck.pending.callId].reported = true;
  }
  ReportPtr known = diagnosis.known;
  if (!known) {
    Finding& finding = diagnosis.finding;
    if (finding.kind != Kind::Misuse) {  // That is no matter of the ranks' being in step.
      addHistory(stuck, finding);
      addCause(stuck, finding);
    }
    addMembers(stuck, peers_.known().size(), finding);
    finding.outcome = outcomeOf(stuck, finding);
    if (finding.severity != Severity::Error) {
      announcer_.announce(std::move(finding));
      return;
    }
    known = environment_.publish(std::move(finding));
  }
  const Snapshot& snapshot = stuck.snapshot;
  Announcement errorReport{known, std::move(diagnosis.groups), stuck.pending.callId,
                           stuck.lane.members};
  errorReport.groups.push_back(stuck.lane.group);
  errorReport.audience.insert(errorReport.audience.end(), diagnosis.audience.begin(),
                              diagnosis.audience.end());
  std::ranges::copy_if(errorReport.audience, std::back_inserter(errorReport.silent),
                       [&](Rank rank) { return snapshot.silent(rank); });
  // The coordinator may now be reading the same answers and writing a report.
  announcer_.propose(std::move(errorReport), kCoordinatorSilences * round_.silence(), now);
}

void Escalation::endWithoutReport(const CallId& id, Time now) {
  lanes_.find(id.lane)->finish(id, now);
  environment_.notify({Event::Type::Ended, id});
}

}  // namespace checked_nccl
