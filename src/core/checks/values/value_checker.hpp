#pragma once

#include <map>
#include <optional>
#include <set>

#include "core/checks/values/diagnose_values.hpp"
#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// Holds back the value-checked collectives of one lane until their values have been cleared.
///
/// Every member sends its summary to the first member, the decider, which clears the calls in
/// order. A call for which any member has no summary is cleared unchecked.
class ValueChecker {
 public:
  /// A call whose values are at fault.
  struct Fault {
    Seq seq;
    Finding finding;
  };

  /// `members` must outlive it.
  ValueChecker(Environment& environment, Id lane, const Ranks& members, Rank self)
      : environment_(environment), lane_(lane), members_(members), self_(self) {}

  Rank decider() const { return members_.front(); }

  /// All members want this call's values checked. Calls must come in order.
  void expect(Seq seq);

  /// This rank has gone on from a call that is not agreed yet, and will have no summary of it.
  void waive(Seq seq) { waived_.insert(seq); }
  bool takeWaiver(Seq seq) { return !waived_.empty() && waived_.erase(seq) != 0; }

  /// Whether this rank has yet to `submit` for a call.
  bool owes(Seq seq) const { return !owed_.empty() && owed_.contains(seq); }

  /// Passes in this rank's summary, or null. `ValuesCleared` follows unless there is a fault.
  void submit(Seq seq, SummaryPtr summary);
  void receive(Rank from, const SubmitValues& values);

  /// Clears the calls that are numbered below `end`.
  void clear(Seq end);

  /// On the decider, checks the calls whose summaries are in.
  std::optional<Fault> decide();
  bool hasUndecided() const { return !undecided_.empty(); }

 private:
  Environment& environment_;
  Id lane_;
  const Ranks& members_;
  Rank self_;
  std::set<Seq> owed_;
  std::set<Seq> waived_;
  std::set<Seq> held_;  ///< Submitted, and not cleared.
  Seq cleared_ = 0;
  // Only the decider uses the rest.
  std::set<Seq> undecided_;
  std::map<Seq, Summaries> gathered_;
  bool faulted_ = false;  ///< A call was at fault, so no later one is cleared.
};

}  // namespace checked_nccl
