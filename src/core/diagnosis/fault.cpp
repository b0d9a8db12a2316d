// Which fault the evidence shows first, and what a fault has left of the call.

#include <algorithm>

#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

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

}  // namespace

std::optional<Diagnosis> diagnoseFault(const Evidence& evidence) {
  const PendingCall& pending = evidence.pending;
  std::optional<Diagnosis> found = existingReport(evidence);
  if (!found && !pending.callId.transfer) {
    if (!pending.matched) {
      found = evidence.seq() == 0 ? diagnoseCreation(evidence) : diagnoseMismatch(evidence);
    }
    // A predicted call runs without its votes, which a late rank can withhold for any time.
    if (!found && pending.started() && !pending.finished) {
      found = diagnoseRefusal(evidence);
    }
  }
  return found ? found : diagnoseDeparture(evidence);
}

void describeAsObserved(Finding& finding) {
  if (finding.kind == Kind::InternalError) {
    finding.severity = Severity::Warning;
    finding.outcome = "The job goes on unchecked.";
  } else if (finding.severity == Severity::Error && finding.kind != Kind::Divergence) {
    finding.outcome =
        "CHECKED_NCCL=observe has stopped nothing, and this group is not checked any further.";
  }
}

std::string outcomeOf(const Evidence& evidence, const Finding& finding) {
  if (finding.severity != Severity::Error) {
    return "The call ran, and the job goes on.";
  }
  if (std::ranges::any_of(finding.rows,
                          [](auto& row) { return row.call && row.call->op == Op::Unreduced; })) {
    return "The gradients of this step have not been averaged over the ranks.";
  }
  if ((!evidence.pending.callId.transfer && evidence.seq() == 0) ||
      std::ranges::all_of(finding.rows,
                          [](auto& row) { return !row.call || info(row.call->op).makesGroup; })) {
    return "The group was not made.";
  }
  const bool launched =
      evidence.pending.started() || std::ranges::any_of(finding.rows, [](auto& row) {
        return row.call && row.call->mayRunAhead;
      });
  return launched ? "The operation may have started, so do not trust its tensors."
                  : "Nothing was sent, and your tensors are unchanged.";
}

}  // namespace checked_nccl
