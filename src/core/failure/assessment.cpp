// The part of the Escalation that decides what a round's answers call for.

#include <algorithm>
#include <utility>

#include "core/base/check.hpp"
#include "core/base/text.hpp"
#include "core/base/timing.hpp"
#include "core/failure/escalation.hpp"

namespace checked_nccl {
namespace {

/// GPUs are too dear to be kept waiting for `CHECKED_NCCL_STALL_S`, once there is little doubt.
constexpr Time kGpuStall = std::chrono::seconds(7);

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

/// Whether the asker's GPU has a call that it has made many times, and that all have launched.
bool runsRoutineCall(const StuckCall& stuck) {
  const Status& own = *stuck.snapshot.status(stuck.snapshot.self);
  const auto call = std::ranges::find(own.queue, stuck.pending.callId, &Wait::callId);
  return call != own.queue.end() && call->matched && call->routine;
}

}  // namespace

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
  if (!since || (link && now < *since + kHardwareWait) ||
      (!allHeard && now < *since + (link ? kLinkHold : kBrokenHold))) {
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
  record.wantsThreads = cycle && cycle->onGpu;
  // Programs poll and listen for messages while they are at other work. And until a stall, a cycle
  // through GPUs that is not proven is most likely a host that has other work to do first.
  if (cycle && !expired && waited < stall_ &&
      (cycle->proof >= Proof::Polling || isBackgroundRecv(stuck))) {
    cycle.reset();
  }
  if (!cycle) {
    record.cycleSince.reset();
    if (timedOut) {
      Diagnosis late = diagnoseLateness(stuck, pending.timeout);
      // Short enough to stay ahead of NCCL's watchdog.
      const Time grace = std::min(kSampleLead, pending.timeout / 2);
      if (!late.known && !blamesHardware(late.finding) && !pending.broken &&
          waited < pending.timeout + grace &&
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
    } else if (!stalls_.said(pending.callId).stall && !expired &&
               (ready(stall_) || (waited >= kGpuStall && runsRoutineCall(stuck)))) {
      Finding finding = diagnoseLateness(stuck, waited).finding;
      if (!ready(stall_) && finding.blame != Blame::Gpu) {
        return;
      }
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
  const Time patience = cycle.onGpu ? std::min(stall_, kGpuStall) : stall_;
  if (cycle.proof == Proof::Certain || timedOut || (patient && waited >= patience)) {
    noteDoubt(cycle, waited);
    report(stuck, std::move(cycle.diagnosis), now);
  } else if (!stalls_.said(pending.callId).cycle && (!threads || sampled(stuck.snapshot)) &&
             now >= since + kSampleLead) {
    const Time limit = patient ? patience : pending.polled ? stuck.lane.timeout : kForever;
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
    // Those are no matter of the ranks' being in step.
    if (finding.kind != Kind::Misuse && finding.kind != Kind::DeviceError) {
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
  // A failed GPU takes all its groups with it, whose members are not known here.
  append(errorReport.audience,
         known->kind == Kind::DeviceError ? peers_.known() : diagnosis.audience);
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
