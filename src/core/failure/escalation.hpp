#pragma once

#include "core/diagnosis/diagnosis.hpp"
#include "core/failure/stalls.hpp"
#include "core/failure/status_round.hpp"

namespace checked_nccl {

/// Decides what to do about this rank's pending calls: when to ask the other ranks, and whether
/// their answers call for waiting on, a notice or an error report. Any waiting rank does this, so
/// no rank is indispensable.
class Escalation {
 public:
  Escalation(Environment& environment, Peers& peers, Lanes& lanes, StatusRound& round,
             Announcer& announcer, Time stall)
      : environment_(environment),
        peers_(peers),
        lanes_(lanes),
        round_(round),
        announcer_(announcer),
        stall_(stall) {}

  void tick(Time now);

  /// Acts on the round, if it has ended.
  void advance(Time now);

  /// Another rank is asking. In a large group, that spares this one from asking the same.
  void noteQuery(Rank asker, const StatusQuery& query, Time now);

  /// Something has happened that may explain a wait, so the next round should not be put off.
  void checkSoon() { nextRound_ = {}; }

 private:
  /// What is remembered about a pending call from one round to the next.
  struct StuckState {
    std::optional<Time> evidenceSince;
    std::optional<Time> cycleSince;
    std::optional<Time> brokenSince;
    std::optional<Time> unsampledSince;
    bool wantsThreads = false;
    bool reported = false;
    bool urgent = false;
    Time deferredUntil{};
  };

  bool due(const PendingCall& pending, Time now);
  void beginRound(const std::vector<PendingCall>& calls, Time now);
  void noteLanes(Snapshot& snapshot);
  void assess(const StuckCall& stuck, const StatusQuery& query, Time now);
  void assessFault(const StuckCall& stuck, Diagnosis diagnosis, const StatusQuery& query, Time now);
  bool bearsWith(const StuckCall& stuck, Finding& finding, Time now);
  void assessMissingVotes(const StuckCall& stuck, const StatusQuery& query, Time now);
  void assessBroken(const StuckCall& stuck, Time now);
  void assessWait(const StuckCall& stuck, const StatusQuery& query, Time now);
  void assessCycle(const StuckCall& stuck, Cycle cycle, bool timedOut, Time now);
  void report(const StuckCall& stuck, Diagnosis diagnosis, Time now);
  void endWithoutReport(const CallId& id, Time now);

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  StatusRound& round_;
  Announcer& announcer_;
  const Time stall_;
  Stalls stalls_{environment_, peers_, lanes_, announcer_, stall_};
  std::map<CallId, StuckState> states_;
  std::set<CallId> asked_;  ///< The calls that the latest round is about.
  Time nextRound_{};
  std::set<Rank> implicated_;  ///< Ranks that the awaited ranks were waiting for.
};

}  // namespace checked_nccl
