// What an inquiry makes of the answers to a round: nothing yet, a notice, or a verdict.

#include <algorithm>
#include <utility>

#include "core/base/text.hpp"
#include "core/failure/inquiry.hpp"
#include "core/node.hpp"

namespace checked_nccl {
namespace {

/// The longest that an inner error waits for its cause.
constexpr Time kBrokenHold = std::chrono::seconds(1);

std::string needName(const LaneSpec& lane, const PendingCall& pending) {
  return callName(lane.name,
                  pending.callId.transfer ? std::nullopt : std::optional(pending.callId.number));
}

std::string after(Time timeout, const char* only = "") {
  return timeout > kForever / 2 ? "only at a timeout, and none is in force"
                                : cat(only, "after ", seconds(timeout));
}

/// A report that another member has already accepted for this lane.
std::optional<Diagnosis> existingReport(const Evidence& evidence) {
  // A running call may be one that the report lets finish.
  if (evidence.pending.matched && !evidence.pending.broken) {
    return std::nullopt;
  }
  for (const Rank member : evidence.lane.members) {
    const LaneStatus* lane = evidence.snapshot.lane(member, evidence.lane.id);
    if (lane != nullptr && lane->failure) {
      return Diagnosis{.known = lane->failure};
    }
  }
  return std::nullopt;
}

std::optional<Diagnosis> diagnoseFault(const Evidence& evidence) {
  const PendingCall& pending = evidence.pending;
  std::optional<Diagnosis> found = existingReport(evidence);
  if (!found && !pending.callId.transfer) {
    if (pending.matched) {
      found = diagnoseRejection(evidence);
    } else {
      found = evidence.seq() == 0 ? diagnoseCreation(evidence) : diagnoseMismatch(evidence);
    }
  }
  return found ? found : diagnoseDeparture(evidence);
}

/// Whether every rank that answered has also said where its threads are.
bool sampled(const Snapshot& snapshot) {
  return std::ranges::all_of(snapshot.ranks, [](const auto& entry) {
    return entry.second.presence != Presence::Answered || entry.second.status->sample;
  });
}

/// Whether another round may find that a suspect is only held up itself: it has not been asked yet,
/// is in a call that nobody was seen to block, or has an error that it is likely to leave with.
bool mayBeCleared(const Snapshot& snapshot, const Ranks& suspects) {
  return std::ranges::any_of(suspects, [&](Rank rank) {
    const Status* status = snapshot.status(rank);
    return snapshot.presence(rank) == Presence::Unasked ||
           (status != nullptr && (status->cause || !status->waits.empty()));
  });
}

std::string outcomeOf(const Evidence& evidence, const Finding& finding) {
  if (finding.warning) {
    return "The call ran, and the job goes on.";
  }
  if (evidence.pending.call->op == Op::NewGroup) {
    return "The group was not made.";
  }
  if (std::ranges::any_of(finding.rows,
                          [](auto& row) { return row.call && row.call->op == Op::Unreduced; })) {
    return "The gradients of this step have not been averaged over the ranks.";
  }
  if (std::ranges::all_of(finding.rows, [](auto& row) {
        return !row.call || info(row.call->op).family == Op::SplitGroup;
      })) {
    return "The group was not made.";
  }
  const bool launched =
      evidence.pending.matched || std::ranges::any_of(finding.rows, [](auto& row) {
        return row.call && row.call->mayRunAhead;
      });
  return launched ? "The operation may have started, so do not trust its tensors."
                  : "Nothing was sent, and your tensors are unchanged.";
}

}  // namespace

void Inquiry::weigh(const Evidence& evidence, const Query& query, Time now) {
  const PendingCall& pending = evidence.pending;
  Case& record = cases_[pending.callId];
  record.name = needName(evidence.lane, pending);
  record.since = pending.since;
  if (pending.warning) {
    if (!query.history) {
      return;
    }
    if (auto diagnosis = diagnoseSites(evidence, true)) {
      conclude(evidence, std::move(*diagnosis), now);
    }
    node_.find(pending.callId.lane)->dropWarning(pending.callId.number);
  } else if (auto diagnosis = diagnoseFault(evidence)) {
    weighFault(evidence, std::move(*diagnosis), query, now);
  } else {
    record.evidenceSince.reset();
    weighWait(evidence, query, now);
  }
}

void Inquiry::weighFault(const Evidence& evidence, Diagnosis diagnosis, const Query& query,
                         Time now) {
  Case& record = cases_[evidence.pending.callId];
  const Time since = record.evidenceSince.value_or(now);
  record.evidenceSince = since;
  if (evidence.pending.droppable) {
    node_.release(evidence.pending.callId, now);
  } else if (diagnosis.known || (query.history && now >= since + diagnosis.patience)) {
    conclude(evidence, std::move(diagnosis), now);
  } else {
    nextRound_ = std::min(nextRound_, now + diagnosis.patience / 8);
    // NCCL may notice the loss too, and torch then ends the process before the report is due.
    if (evidence.pending.call->onGpu && evidence.pending.matched &&
        diagnosis.finding.kind == Kind::RankLost && !std::exchange(record.lossNoticed, true)) {
      environment_.notice(renderNotice(
          diagnosis.finding,
          cat("notice: ", diagnosis.finding.summary, " while ", record.name, " was on the GPU")));
    }
  }
}

void Inquiry::weighWait(const Evidence& evidence, const Query& query, Time now) {
  const PendingCall& pending = evidence.pending;
  const Time waited = now - pending.since;
  const bool expired = waited >= pending.timeout;
  Case& record = cases_[pending.callId];
  if (pending.broken && !expired) {
    const Time since = record.brokenSince.value_or(now);
    record.brokenSince = since;
    const bool allHeard = std::ranges::all_of(neededRanks(evidence.lane, pending), [&](Rank rank) {
      return evidence.snapshot.status(rank) != nullptr;
    });
    if (allHeard || now >= since + kBrokenHold) {
      node_.release(pending.callId, now);
    }
    return;
  }

  // Waiting to deliver a message that nobody has asked for must not become a fault itself.
  if (pending.droppable && !pending.matched) {
    if (expired || waitsForAsker(evidence.snapshot, pending.peer)) {
      node_.release(pending.callId, now);
    }
    return;
  }

  const auto ready = [&](Time deadline) {
    return query.threads && waited >= deadline &&
           (sampled(evidence.snapshot) || waited >= deadline + kSampleLead);
  };
  const bool timedOut = query.history && ready(pending.timeout);
  std::optional<Cycle> cycle = diagnoseCycle(evidence);
  if (!cycle) {
    cycle = diagnoseQueues(evidence);
    // Until a stall, one that is not proven is most likely a host that has other work to do first.
    if (cycle && cycle->proof == Proof::Gpu && !expired && waited < node_.options().stall) {
      cycle.reset();
    }
  }
  if (!cycle) {
    record.cycleSince.reset();
    record.wantsThreads = false;
    if (timedOut) {
      Diagnosis late = diagnoseLateness(evidence, pending.timeout);
      // Short enough to stay ahead of NCCL's watchdog.
      const Time grace = std::min(kSampleLead, pending.timeout / 2);
      if (!pending.broken && waited < pending.timeout + grace &&
          mayBeCleared(evidence.snapshot, late.finding.suspects)) {
        return;
      }
      // A running operation that nobody holds up may just be long. Gloo is the judge of that, but
      // NCCL's watchdog would end the process with no word of where the call is from.
      if (!pending.matched || pending.broken || pending.call->onGpu ||
          !late.finding.suspects.empty()) {
        conclude(evidence, std::move(late), now);
      }
    } else if (!record.stallNoticed && !expired && ready(node_.options().stall)) {
      record.stallNoticed = true;
      Finding finding = diagnoseLateness(evidence, waited).finding;
      addNcclRules(evidence, finding);
      finding.helps.clear();
      finding.outcome = cat("Still waiting; this becomes an error ", after(pending.timeout), ".");
      environment_.notice(
          renderNotice(finding, cat("notice: stall at ", record.name, ": ", finding.summary)));
    }
    return;
  }
  weighCycle(evidence, std::move(*cycle), timedOut, now);
}

void Inquiry::weighCycle(const Evidence& evidence, Cycle cycle, bool timedOut, Time now) {
  const PendingCall& pending = evidence.pending;
  const Time waited = now - pending.since;
  Case& record = cases_[pending.callId];
  const Time since = record.cycleSince.value_or(now);
  record.cycleSince = since;
  record.wantsThreads = true;
  Finding& finding = cycle.diagnosis.finding;
  const bool patient = cycle.proof == Proof::IdleThreads;
  const bool gpu = cycle.proof == Proof::Gpu;
  if (cycle.proof == Proof::Certain || timedOut || (patient && waited >= node_.options().stall)) {
    if (cycle.proof != Proof::Certain) {
      finding.notes.push_back(cat(gpu ? "nothing" : "these ranks have other threads, but none",
                                  " broke the cycle in ", seconds(waited)));
    }
    conclude(evidence, std::move(cycle.diagnosis), now);
  } else if (!record.cycleNoticed && (gpu || sampled(evidence.snapshot)) &&
             now >= since + kSampleLead) {
    record.cycleNoticed = record.stallNoticed = true;
    finding.outcome = cat(
        gpu ? "These ranks" : "Other threads of these ranks",
        " may still break the cycle, so this becomes an error ",
        after(std::min(pending.timeout, patient ? node_.options().stall : kForever), "only "), ".");
    addNcclRules(evidence, finding);
    environment_.notice(renderNotice(finding, "notice: possible deadlock: " + finding.summary));
  }
}

void Inquiry::conclude(const Evidence& evidence, Diagnosis diagnosis, Time now) {
  cases_[evidence.pending.callId].concluded = true;
  ReportPtr report = diagnosis.known;
  if (!report) {
    Finding& finding = diagnosis.finding;
    addHistory(evidence, finding);
    addTraining(evidence, finding);
    addNcclRules(evidence, finding);
    if (evidence.pending.call->op != Op::NewGroup &&
        evidence.lane.members.size() < node_.knownRanks().size()) {
      finding.notes.push_back(cat("group \"", finding.group, "\" is ",
                                  rankList(evidence.lane.members), "; all ranks here are global"));
    }
    finding.outcome = outcomeOf(evidence, finding);
    report = render(finding, environment_.random());
    if (finding.warning) {
      environment_.publish(report, true);
      return;
    }
  }
  const Snapshot& snapshot = evidence.snapshot;
  Verdict verdict{report, std::move(diagnosis.groups), evidence.pending.callId,
                  evidence.lane.members};
  verdict.groups.push_back(evidence.lane.group);
  verdict.audience.insert(verdict.audience.end(), diagnosis.audience.begin(),
                          diagnosis.audience.end());
  verdict.audience = sorted(std::move(verdict.audience));
  std::erase_if(verdict.audience, [&](Rank rank) { return node_.departure(rank) != nullptr; });
  std::ranges::copy_if(verdict.audience, std::back_inserter(verdict.silent), [&](Rank rank) {
    return snapshot.presence(rank) == Presence::Frozen ||
           snapshot.presence(rank) == Presence::Unreachable;
  });
  // Ranks that conclude at the same time pick the same arbiter, and so end with the same report.
  const auto arbiter = std::ranges::find_if(verdict.audience, [&](Rank rank) {
    return snapshot.presence(rank) == Presence::Answered &&
           !snapshot.departed(rank, evidence.lane.id);
  });
  const Rank chosen = arbiter == verdict.audience.end() ? node_.self() : *arbiter;
  node_.propose(std::move(verdict), chosen, now);
}

}  // namespace checked_nccl
