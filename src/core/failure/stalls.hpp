#pragma once

#include <map>
#include <set>

#include "core/base/ranks.hpp"
#include "core/base/text.hpp"
#include "core/base/timing.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/failure/announcer.hpp"

namespace checked_nccl {

/// Words the notices about this rank's pending calls, and withdraws them if a call goes ahead.
class Stalls {
 public:
  /// What this rank has offered to say of one pending call.
  struct Said {
    bool stall = false;  ///< A notice of a cycle counts too.
    bool cycle = false;
    bool loss = false;
    Time quietUntil{};  ///< Another rank has given the notice, or is about to.
  };

  Stalls(Environment& environment, Peers& peers, Lanes& lanes, Announcer& announcer, Time stall)
      : environment_(environment),
        peers_(peers),
        lanes_(lanes),
        announcer_(announcer),
        stall_(stall) {}

  Said said(const CallId& call) const {
    const auto found = subjects_.find(call);
    return found != subjects_.end() ? found->second.said : Said{};
  }

  /// These do nothing while it is another rank's turn.
  void ofStall(const StuckCall& stuck, Finding finding, Time now) {
    offer(stuck, asStall("stall"_finding, "stall at " + subjectOf(stuck).name, std::move(finding)),
          now);
  }

  void ofCycle(const StuckCall& stuck, Finding finding, Time now) {
    const bool offered = offer(
        stuck, asStall("possible_deadlock"_finding, "possible deadlock", std::move(finding)), now);
    subjectOf(stuck).said.cycle = offered;
  }

  /// A rank was lost while the call was on the GPU. This is printed at once, and only once.
  void ofLoss(const StuckCall& stuck, Finding finding) {
    if (Subject& subject = subjectOf(stuck); !std::exchange(subject.said.loss, true)) {
      finding.kind = Kind::Checker;
      finding.severity = Severity::Notice;
      finding.code = "lost_on_gpu"_finding;
      finding.summary += cat(" while ", subject.name, " was on the GPU");
      announcer_.announce(std::move(finding));
    }
  }

  /// The waits of all but the `open` calls are over.
  void tick(const std::set<CallId>& open, Time now) {
    for (auto entry = subjects_.begin(); entry != subjects_.end();) {
      auto& [call, subject] = *entry;
      const Announcer::Fate fate = announcer_.fateOf(subject.notice);
      if (!open.contains(call)) {
        announcer_.withdraw(subject.notice);
        const Lane* lane = lanes_.find(call.lane);
        if ((fate == Announcer::Fate::Printed || subject.said.loss) &&
            (lane == nullptr || !lane->failed())) {
          announcer_.announce(
              withdrawal(cat(subject.name, " went ahead after ", seconds(now - subject.since))));
        }
        entry = subjects_.erase(entry);
        continue;
      }
      if (subject.notice != 0 && fate == Announcer::Fate::Dropped) {
        // The other rank's wait may end before this one's, so the notice is offered again.
        subject.notice = 0;
        subject.said = {.loss = subject.said.loss,
                        .quietUntil = now + std::max(stall_, kSampleLead)};
      }
      ++entry;
    }
  }

 private:
  struct Subject {
    Said said;
    std::uint64_t notice = 0;  ///< The id of the one that has been proposed.
    std::string name;          ///< For withdrawing a notice once the call is gone.
    Time since{};
  };

  Subject& subjectOf(const StuckCall& stuck) {
    const CallId& call = stuck.pending.callId;
    Subject& subject = subjects_[call];
    subject.name = callName(stuck.lane.name, call.p2p ? std::nullopt : std::optional(call.number));
    subject.since = stuck.pending.since;
    return subject;
  }

  bool offer(const StuckCall& stuck, Finding finding, Time now) {
    Subject& subject = subjectOf(stuck);
    Ranks waiting;
    for (const Row& row : finding.rows) {
      append(waiting, row.call ? row.ranks : Ranks{});
    }
    // The lowest of them goes first, since that is the log which people read.
    if (subject.said.quietUntil == Time{} &&
        std::ranges::any_of(waiting, [&](Rank rank) { return rank < peers_.self(); })) {
      subject.said.quietUntil = now + kSampleLead;
    }
    if (now < subject.said.quietUntil) {
      return false;
    }
    subject.said.stall = true;
    announcer_.withdraw(subject.notice);
    const auto silent = [&](Rank rank) { return stuck.snapshot.silent(rank); };
    Announcement notice{.audience = peers_.known(),
                        .silent = where(peers_.known(), silent),
                        .about = finding.suspects.empty() ? waiting : finding.suspects};
    notice.report = environment_.publish(std::move(finding));
    subject.notice = notice.report->id;
    announcer_.propose(std::move(notice), kCoordinatorSilences * kSilence, now);
    return true;
  }

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  Announcer& announcer_;
  const Time stall_;
  std::map<CallId, Subject> subjects_;
};

}  // namespace checked_nccl
