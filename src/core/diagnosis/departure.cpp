// Faults in which a rank is gone, or the checker has failed.

#include <algorithm>

#include "core/base/text.hpp"
#include "core/diagnosis/causes/causes.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

/// Time for the other ranks to arrive or leave, so that the report names all who are gone. It also
/// lets a call end that a rank outlived by only a moment.
constexpr Time kTimeout = 500ms;

/// NCCL's watchdog, from which the end of a GPU operation is learnt, can look only once a second.
constexpr Time kGpuTimeout = 1200ms;

/// For a running call on the CPU whose departed rank may well have finished its share. If it had
/// not, the backend nearly always fails at once. Otherwise only time can tell, and this is more
/// than the call needs at 10 MB/s.
Time timeoutInDoubt(const StuckCall& stuck) {
  const auto copies = stuck.pending.callId.p2p ? 1 : stuck.lane.members.size();
  const std::chrono::duration<double> moving(1e-7 * static_cast<double>(copies) *
                                             static_cast<double>(stuck.pending.call->bytes));
  return std::chrono::duration_cast<Time>(
      std::min<std::chrono::duration<double>>(5s + moving, stuck.pending.timeout));
}

/// Whether a rank ended without a word, and nobody could see how far it had got.
bool isInDoubt(const StuckCall& stuck, Rank rank) {
  const Snapshot& snapshot = stuck.snapshot;
  return snapshot.presence(rank) == Presence::Died &&
         (stuck.pending.callId.p2p || std::ranges::none_of(stuck.lane.members, [&](Rank example) {
            const LaneStatus* lane = snapshot.lane(example, stuck.lane.id);
            return lane != nullptr && contains(lane->unfinishedBy, rank);
          }));
}

/// Whether a departed rank is still finishing the calls that it has made. What it has left on the
/// GPU in a closed lane will be aborted.
bool isFinishing(const StuckCall& stuck, Rank rank) {
  const LaneStatus* lane = stuck.snapshot.lane(rank, stuck.lane.id);
  return stuck.snapshot.presence(rank) == Presence::Answered &&
         !(stuck.pending.call->onGpu && lane != nullptr &&
           lane->stage == LaneStatus::Stage::Closed);
}

/// Whether a departed rank had done its share of a collective.
bool didItsShare(const StuckCall& stuck, Rank rank) {
  const Snapshot& snapshot = stuck.snapshot;
  if (const LaneStatus* lane = snapshot.lane(rank, stuck.lane.id)) {
    const bool madeIsEnough = stuck.pending.finished || isFinishing(stuck, rank);
    return (madeIsEnough ? lane->submitted : lane->finished) > stuck.seq();
  }
  if (stuck.pending.finished && snapshot.presence(rank) == Presence::Died) {
    return true;  // Its votes may have been waiting for a batch.
  }
  if (snapshot.presence(rank) != Presence::Died) {
    // The rank has no record of the lane. If the votes are in, it finished and closed it long ago.
    return stuck.pending.matched || stuck.pending.finished;
  }
  return std::ranges::any_of(stuck.lane.members, [&](Rank example) {
    const LaneStatus* lane = snapshot.lane(example, stuck.lane.id);
    return lane != nullptr && contains(lane->finishedBy, rank);
  });
}

/// Whether a departed rank may still be the other end of a send or recv.
bool mayYetSendOrRecv(const StuckCall& stuck, Rank rank) {
  const PendingCall& pending = stuck.pending;
  const Snapshot& snapshot = stuck.snapshot;
  const Status* status = snapshot.status(rank);
  if (status == nullptr) {
    return false;
  }
  if (pending.matched) {  // A rank that leaves in good order finishes its matched sends and recvs
                          // first.
    return isFinishing(stuck, rank) || !(status->raised || (status->cause && pending.call->onGpu));
  }
  const LaneStatus* lane = snapshot.lane(rank, stuck.lane.id);
  if (lane == nullptr || snapshot.presence(rank) == Presence::Left) {
    return false;
  }
  // The rank's answer follows all its earlier messages, so only our offer can still be in transit.
  const auto listens = [&](const OpenP2p& open) {
    return open.from == rank && open.call->op == Op::Recv &&
           (open.call->peer == snapshot.self || open.call->peer == kAnyRank) &&
           open.call->tag == pending.call->tag;
  };
  return pending.call->op == Op::Send &&
         (lane->openCut || std::ranges::any_of(lane->open, listens));
}

Ranks missedRanks(const StuckCall& stuck) {
  const PendingCall& pending = stuck.pending;
  const Ranks needed = without(neededRanks(stuck.lane, pending), {stuck.snapshot.self});
  const Ranks missed = where(needed, [&](Rank rank) {
    return stuck.snapshot.departed(rank, stuck.lane.id) &&
           !(pending.callId.p2p ? mayYetSendOrRecv(stuck, rank) : didItsShare(stuck, rank));
  });
  // Any one sender would do for an any-source recv.
  return pending.callId.p2p && missed.size() < needed.size() ? Ranks{} : sorted(missed);
}

void describeLoss(const StuckCall& stuck, const Ranks& lost, Finding& finding) {
  const Ranks left = where(lost, [&](Rank rank) { return stuck.snapshot.status(rank); });
  const Ranks raised =
      where(left, [&](Rank r) { return !stuck.snapshot.status(r)->raised->aborted; });
  const Ranks cutOff = where(lost, [&](Rank rank) { return stuck.snapshot.hostLost(rank); });
  const Ranks died = without(without(lost, left), cutOff);
  finding.kind = Kind::RankLost;
  finding.suspects = lost;
  finding.blame = cutOff == lost ? Blame::Host : left == lost ? Blame::Program : Blame::Unknown;
  finding.summary = rankList(lost) + (!cutOff.empty()  ? agree(lost, " is lost", " are lost")
                                      : !died.empty()  ? " died"
                                      : raised == left ? " raised an exception"
                                      : raised.empty() ? " aborted the group"
                                                       : " left the group");
  adviseOnHosts(cutOff, finding);
  if (!raised.empty()) {
    finding.help("fix_the_exception"_code, "Fix the exception on ", rankList(raised),
                 "; the other ranks are only waiting for it.");
  }
  if (!died.empty()) {
    finding.help("read_the_log"_code, "The cause is not known here. Read the end of the log of ",
                 rankList(died), ", and look in dmesg on ", agree(died, "its host", "their hosts"),
                 " for an out-of-memory kill or a segfault.");
  }
}

void describeSkip(const StuckCall& stuck, const Ranks& missed, const Ranks& callers,
                  Finding& finding) {
  const std::string_view op = info(stuck.pending.call->op).name;
  if (stuck.pending.callId.p2p) {
    finding.suspects = missed;
    finding.summary = cat(rankList(missed), " left without the ",
                          stuck.pending.call->op == Op::Send ? "recv" : "send", " for this ", op);
    finding.help("one_recv_for_each_send"_code,
                 "Every send needs one recv, with the same peer and tag.");
    return;
  }
  if (stuck.pending.matched) {
    finding.suspects = missed;
    finding.summary = cat(rankList(missed), " left before this ", op, " had finished");
    finding.help(
        "left_early"_code,
        "A rank does not wait for its calls if it aborts the group, or destroys it while an "
        "exception is on its way out. Look for either.");
    return;
  }
  const bool mostLeft = 2 * missed.size() > stuck.lane.members.size();
  finding.suspects = mostLeft ? callers : missed;
  finding.summary = mostLeft ? cat("only ", rankList(callers), " made this ", op, "; ",
                                   rankList(missed), " left without it")
                             : cat(rankList(missed), " left without making this ", op);
  finding.help(
      "same_number_of_calls"_code,
      "Every rank must make the same number of calls. Look for a break, continue, return or except "
      "that only some ranks take.");
}

}  // namespace

std::optional<Diagnosis> diagnoseDeparture(const StuckCall& stuck) {
  const Snapshot& snapshot = stuck.snapshot;
  const PendingCall& pending = stuck.pending;
  Ranks missed = missedRanks(stuck);
  // Where nothing holds a backend's error back, a rank can leave with the mere echo of another's
  // end.
  const Ranks echoes = where(missed, [&](Rank rank) {
    const Status* status = snapshot.status(rank);
    return status != nullptr && status->afterBackendError && !status->cause;
  });
  if (echoes.size() < missed.size() || std::ranges::any_of(echoes, [&](Rank rank) {
        return snapshot.presence(rank) == Presence::Answered;
      })) {
    missed = without(missed, echoes);
  }
  if (missed.empty()) {
    return std::nullopt;
  }
  Diagnosis diagnosis{.finding = stuck.finding(Kind::Skipped)};
  Finding& finding = diagnosis.finding;
  Ranks lost;
  for (const Rank rank : missed) {
    const Status* status = snapshot.status(rank);
    if (status != nullptr && status->cause) {
      diagnosis.known = status->cause;
      return diagnosis;
    }
    if (status == nullptr || status->raised) {
      lost.push_back(rank);
    }
  }

  Ranks callers = {snapshot.self};
  Ranks absent = missed;
  finding.rows = stuck.callRows(missed);
  if (!pending.callId.p2p) {
    callers = sorted(without(stuck.lane.members, missed));
    std::erase_if(callers, [&](Rank r) { return !snapshot.call(r, stuck.lane.id, stuck.seq()); });
    absent = pending.matched ? missed : without(stuck.lane.members, callers);
  }
  append(finding.rows, stuck.absences(absent));
  if (lost.empty()) {
    describeSkip(stuck, missed, callers, finding);
  } else {
    describeLoss(stuck, lost, finding);
  }
  // A predicted call may be running with a rank that has died, whose vote was never passed on.
  const bool running =
      pending.matched || (pending.predicted && std::ranges::none_of(missed, [&](Rank rank) {
                            const LaneStatus* lane = snapshot.lane(rank, stuck.lane.id);
                            return lane != nullptr && lane->submitted <= stuck.seq();
                          }));
  if (absent.size() > missed.size() || (running && !pending.broken)) {
    diagnosis.maxWait = running && pending.call->onGpu ? kGpuTimeout : kTimeout;
  }
  if (running && !pending.broken && !pending.call->onGpu &&
      std::ranges::all_of(missed, [&](Rank rank) { return isInDoubt(stuck, rank); })) {
    diagnosis.maxWait = timeoutInDoubt(stuck);
  }
  return diagnosis;
}

Finding describeAbandonment(const StuckCall& stuck) {
  const Ranks self = {stuck.snapshot.self};
  Finding finding = stuck.finding(Kind::RankLost);
  finding.rows = {{.ranks = self, .call = stuck.pending.call}};
  append(finding.rows, stuck.absences(self));
  describeLoss(stuck, self, finding);
  finding.outcome = mayHaveStarted(true);
  return finding;
}

Finding describeInternalError(Rank rank, const std::string& what) {
  return {.kind = Kind::InternalError,
          .summary = "the checker cannot go on",
          .notes = {{"own_fault"_code, cat("rank ", rank, " found that ", what)},
                    {"own_fault"_code, "this is not a finding about your program"}},
          .helps = {{"log_the_protocol"_code,
                     "Run again with CHECKED_NCCL_DEBUG=1, which logs the protocol, to tell a lost "
                     "connection from a bug in checked_nccl. CHECKED_NCCL=0 runs unchecked."}},
          .outcome = "Calls in flight may have started, so do not trust their tensors."};
}

}  // namespace checked_nccl
