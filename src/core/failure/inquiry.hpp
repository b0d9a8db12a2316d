#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {

class Node;

/// Finds out why this rank's calls are not ending.
///
/// It works in rounds. A round asks every rank that could be the cause for its status, and gives
/// the answers to the diagnoses. Any waiting rank can run one, so no rank is indispensable.
class Inquiry {
 public:
  Inquiry(Node& node, Environment& environment) : node_(node), environment_(environment) {}

  void tick(Time now);
  void receive(Rank from, const Reply& reply, Time now);

  /// Another rank is asking. In a large group, that spares this one from asking the same.
  void noteQuery(Rank from, const Query& query, Time now);

  /// Something has happened that may explain a wait, so the next round should not be put off.
  void hurry() { nextRound_ = {}; }

 private:
  /// Stacks are asked for this long before they are needed.
  static constexpr Time kSampleLead = std::chrono::seconds(1);

  /// What is remembered about a need from one round to the next.
  struct Case {
    std::optional<Time> evidenceSince;
    std::optional<Time> cycleSince;
    std::optional<Time> brokenSince;
    bool wantsThreads = false;
    bool cycleNoticed = false;
    bool stallNoticed = false;
    bool lossNoticed = false;
    bool concluded = false;
    bool urgent = false;
    Time deferredUntil{};
    std::string name;  ///< For withdrawing a notice once the need is gone.
    Time since{};
  };

  struct Round {
    Query query;
    std::set<Rank> scope;
    std::map<Rank, StatusPtr> answers;
    Ranks relayed;          ///< Ranks that have only been asked through others.
    std::size_t width = 0;  ///< How many of them were last asked directly.
    Time heard{};           ///< When that was, or when the last answer came.
  };

  static Ranks neededRanks(const LaneSpec& lane, const PendingCall& pending);
  void closeCases(const std::vector<PendingCall>& needs, Time now);
  bool due(const PendingCall& pending, Time now);
  void begin(const std::vector<PendingCall>& needs, Time now);
  void askThroughOthers(Time now);
  void advance(Time now);
  void noteLanes(Snapshot& snapshot);
  std::optional<Snapshot> snapshot(const Round& round, Time now) const;
  void weigh(const Evidence& evidence, const Query& query, Time now);
  void weighFault(const Evidence& evidence, Diagnosis diagnosis, const Query& query, Time now);
  void weighWait(const Evidence& evidence, const Query& query, Time now);
  void weighCycle(const Evidence& evidence, Cycle cycle, bool timedOut, Time now);
  void conclude(const Evidence& evidence, Diagnosis diagnosis, Time now);

  Node& node_;
  Environment& environment_;
  std::map<CallId, Case> cases_;
  std::optional<Round> round_;
  std::uint64_t rounds_ = 0;
  Time nextRound_{};
  std::set<Rank> implicated_;                 ///< Ranks that the awaited ranks were waiting for.
  std::map<Rank, Time> unanswered_;           ///< A rank is not asked again until it has answered.
  std::map<Rank, std::uint64_t> activities_;  ///< As of the last round.
};

}  // namespace checked_nccl
