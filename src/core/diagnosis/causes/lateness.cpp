// What to do about a rank that is late. More time is advised only for one that is at work.

#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {

void adviseOnHosts(const Ranks& ranks, Finding& finding) {
  if (!ranks.empty()) {
    finding.help("check_the_host"_code, "Check the host of ", rankList(ranks),
                 ", and the network and firewalls on the way to it.");
  }
}

void adviseOnLateness(const StuckCall& stuck, const Ranks& late, Finding& finding) {
  const Snapshot& snapshot = stuck.snapshot;
  const auto who = [&](Presence presence, BlockedOn blockedOn = BlockedOn::None) {
    return where(late, [&](Rank rank) {
      const ThreadState* thread = snapshot.leadThread(rank);
      const bool atWork = thread == nullptr || thread->blockedOn == BlockedOn::Gpu;
      return snapshot.presence(rank) == presence &&
             (atWork ? BlockedOn::None : thread->blockedOn) == blockedOn;
    });
  };
  if (const Ranks ranks = who(Presence::Answered, BlockedOn::Input); !ranks.empty()) {
    finding.help("answer_the_prompt"_code, "More time will not bring ", rankList(ranks),
                 " its input. Look for a prompt or a breakpoint(), and give the answer by an "
                 "argument or a setting.");
  }
  if (const Ranks ranks = who(Presence::Answered, BlockedOn::FileLock); !ranks.empty()) {
    finding.help("find_the_lock"_code, "Find who holds the lock that keeps ", rankList(ranks),
                 " waiting. If that is a rank in this call, or a process that is gone, more time "
                 "will not help.");
  }
  if (const Ranks ranks = who(Presence::Answered, BlockedOn::Store); !ranks.empty()) {
    finding.help("set_the_key"_code, "Find who is to set the key that keeps ", rankList(ranks),
                 " waiting. If that is a rank in this call, more time will not help: set the key "
                 "before the call.");
  }
  if (const Ranks ranks = who(Presence::Frozen); !ranks.empty()) {
    finding.help("look_for_a_stop"_code, "Look for a debugger, a SIGSTOP or heavy swapping where ",
                 rankList(ranks), agree(ranks, " runs.", " run."));
  }
  adviseOnHosts(who(Presence::Unreachable), finding);
  const Ranks living = where(late, [&](Rank rank) {
    return snapshot.presence(rank) == Presence::Answered && !snapshot.status(rank)->hasError();
  });
  if (!late.empty() && late == finding.suspects) {
    finding.blame = late == living                       ? Blame::Program
                    : late == who(Presence::Unreachable) ? Blame::Host
                                                         : Blame::Unknown;
  }
  const Ranks slow =
      where(who(Presence::Answered), [&](Rank rank) { return !snapshot.status(rank)->hasError(); });
  if (!slow.empty() && finding.helps.empty()) {
    const LaneSpec& lane = stuck.lane;
    const bool cut = lane.longestTimeout < kForever &&
                     (lane.timeout >= lane.longestTimeout || stuck.pending.polled);
    finding.help(
        cut ? "raise_the_setting"_code : "raise_the_timeout"_code, "If ", rankList(slow),
        agree(slow, " is", " are"), " only slow, raise ",
        cut ? "CHECKED_NCCL_TIMEOUT_S, which set this limit." : "timeout= for this group.");
  }
}

}  // namespace checked_nccl
