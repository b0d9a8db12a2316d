// Which fault the evidence shows first, and what a fault has left of the call.

#include <algorithm>

#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

/// A report that another member has already accepted for this lane.
std::optional<Diagnosis> existingReport(const StuckCall& stuck) {
  // A running call may be one that the report lets finish.
  if (stuck.pending.matched && !stuck.pending.broken) {
    return std::nullopt;
  }
  for (const Rank member : stuck.lane.members) {
    const LaneStatus* lane = stuck.snapshot.lane(member, stuck.lane.id);
    if (lane != nullptr && lane->failure) {
      return Diagnosis{.known = lane->failure};
    }
  }
  return std::nullopt;
}

constexpr const char* kLater =
    "or any GPU tensor that was written later, parameters and optimizer state included.";

/// Whether some rank's GPU has a call of the group, which fails with all its lanes.
bool runsOnGpu(const StuckCall& stuck) {
  return std::ranges::any_of(stuck.snapshot.ranks, [&](const auto& entry) {
    const StatusPtr& status = entry.second.status;
    return status && std::ranges::any_of(status->queue, [&](const Wait& wait) {
             const LaneStatus* lane = status->lane(wait.callId.lane);
             return lane != nullptr && lane->group == stuck.lane.group;
           });
  });
}

}  // namespace

std::optional<Diagnosis> diagnoseFault(const StuckCall& stuck) {
  const PendingCall& pending = stuck.pending;
  std::optional<Diagnosis> found = existingReport(stuck);
  found = found ? found : diagnoseDevice(stuck);
  if (!found && !pending.callId.p2p) {
    if (!pending.matched) {
      found = stuck.seq() == 0 ? diagnoseCreation(stuck) : diagnoseMismatch(stuck);
    }
    // A predicted call runs without its votes, which a late rank can withhold for any time.
    if (!found && pending.started() && !pending.finished) {
      found = diagnoseRefusal(stuck);
    }
  }
  return found ? found : diagnoseDeparture(stuck);
}

void describeAsUnenforced(Finding& finding) {
  if (finding.kind == Kind::InternalError) {
    finding.severity = Severity::Warning;
    finding.outcome = "The job goes on unchecked.";
  } else if (finding.severity == Severity::Error && finding.kind != Kind::Divergence) {
    finding.outcome =
        "CHECKED_NCCL=observe has stopped nothing, and this group is not checked any further.";
  }
}

std::string mayHaveStarted(bool onGpu) {
  return onGpu
             ? cat("The operation may have started, so do not trust or save its tensors, ", kLater)
             : "The operation may have started, so do not trust its tensors.";
}

std::string outcomeOf(const StuckCall& stuck, const Finding& finding) {
  if (finding.severity != Severity::Error) {
    return "The call ran, and the job goes on.";
  }
  if (finding.kind == Kind::DeviceError) {
    return mayHaveStarted(true);
  }
  if (std::ranges::any_of(finding.rows,
                          [](auto& row) { return row.call && row.call->op == Op::Unreduced; })) {
    return "The gradients of this step have not been averaged over the ranks.";
  }
  if ((!stuck.pending.callId.p2p && stuck.seq() == 0) ||
      std::ranges::all_of(finding.rows,
                          [](auto& row) { return !row.call || info(row.call->op).makesGroup; })) {
    return "The group was not made.";
  }
  const bool launched = stuck.pending.started() || std::ranges::any_of(finding.rows, [](auto& row) {
                          return row.call && row.call->mayRunAhead;
                        });
  const bool onGpu = stuck.pending.call->onGpu || std::ranges::any_of(finding.rows, [](auto& row) {
                       return row.call && row.call->onGpu;
                     });
  if (!onGpu && runsOnGpu(stuck)) {
    return cat(
        "The group's unfinished GPU calls are aborted, so do not trust or save their tensors, ",
        launched ? "those of this call, " : "", kLater);
  }
  return launched ? mayHaveStarted(onGpu) : "Nothing was sent, and your tensors are unchanged.";
}

}  // namespace checked_nccl
