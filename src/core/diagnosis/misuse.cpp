// Calls that torch accepts, and that are nearly always a mistake.

#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {

std::optional<Diagnosis> diagnoseSharedSlots(const StuckCall& stuck) {
  Finding finding = stuck.finding(Kind::Misuse);
  CallPtr first;
  bool someDoNot = false;
  for (const Rank member : stuck.lane.members) {
    const CallPtr call = stuck.snapshot.call(member, stuck.lane.id, stuck.seq());
    if (call && call->form.sharedSlots) {
      finding.suspects.push_back(member);
      addRow(finding.rows, {.ranks = {member}, .call = call});
      first = first ? first : call;
    }
    someDoNot = someDoNot || (call && !call->form.sharedSlots);
  }
  if (!first || !first->form.sharedSlots) {
    return std::nullopt;
  }
  finding.severity = Severity::Warning;
  finding.suspects = sorted(std::move(finding.suspects));
  finding.summary = cat("the output tensors of ", info(first->op).name, " share memory on ",
                        rankList(finding.suspects));
  if (!someDoNot) {  // A member that could not say may have done the same.
    finding.suspects.clear();
  }
  finding.note("slots_overlap"_code, "entries ", first->form.sharedSlots->first, " and ",
               first->form.sharedSlots->second,
               " of the list overlap, so one rank's data overwrites another's");
  finding.help("own_slots"_code,
               "Make a tensor for each rank: [torch.empty_like(x) for _ in range(world_size)]. "
               "[tensor] * world_size repeats the same one.");
  return Diagnosis{.finding = std::move(finding)};
}

Finding describeDroppedSend(Rank sender, const CallPtr& call) {
  Finding finding{.kind = Kind::Misuse, .severity = Severity::Warning, .suspects = {sender}};
  finding.summary = cat("rank ", sender, " dropped the handle of an isend that had not ended");
  finding.rows = {{.ranks = {sender}, .call = call}};
  finding.help("keep_the_handle"_code,
               "Keep what isend returns, and call its wait(). Plain Gloo gives up a message whose "
               "handle is dropped, so the recv fails or hangs.");
  finding.outcome = "The checker still sends the message, and the job goes on.";
  return finding;
}

}  // namespace checked_nccl
