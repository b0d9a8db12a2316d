#pragma once

#include <map>
#include <optional>
#include <set>

#include "core/protocol/environment.hpp"
#include "core/values/diagnose_values.hpp"

namespace checked_nccl {

/// Holds back the audited collectives of one lane until their values have been judged.
///
/// Every member sends its summary to the first, the judge, which clears the calls in order. A
/// member that has no summary abstains, and that clears the call unchecked.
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

  Rank judge() const { return members_.front(); }

  /// All members have asked for this call to be audited. Calls must come in order.
  void expect(Seq seq);

  /// Whether this rank has yet to submit or abstain for a call.
  bool owes(Seq seq) const { return !owed_.empty() && owed_.contains(seq); }

  /// Passes in this rank's summary, or null. `Environment::cleared` follows unless there is a
  /// fault.
  void submit(Seq seq, SummaryPtr summary);
  void receive(Rank from, const SubmitValues& audit);

  /// Clears the calls that are numbered below `end`.
  void clear(Seq end);

  /// On the judge, rules on the calls whose summaries are in.
  std::optional<Fault> rule();

 private:
  Environment& environment_;
  Id lane_;
  const Ranks& members_;
  Rank self_;
  std::set<Seq> owed_;
  std::set<Seq> held_;  ///< Submitted, and not cleared.
  Seq cleared_ = 0;
  std::set<Seq> undecided_;  ///< The judge's: calls that await a ruling,
  std::map<Seq, Summaries> gathered_;
  bool faulted_ = false;  ///< and whether one has ended them all.
};

}  // namespace checked_nccl
