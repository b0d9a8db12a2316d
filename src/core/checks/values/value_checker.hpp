#pragma once

#include <optional>
#include <set>

#include "core/checks/values/diagnose_values.hpp"
#include "core/protocol/environment.hpp"
#include "core/protocol/gather.hpp"

namespace checked_nccl {

/// Holds back the value-checked collectives of one lane until their values have been cleared.
///
/// Every member sends its summary to the first member, the coordinator, which clears the calls in
/// order. A call for which any member has no summary is cleared unchecked.
class ValueChecker {
 public:
  /// `spec` must outlive it.
  ValueChecker(Environment& environment, Peers& peers, const LaneSpec& spec);

  /// All members want this call's values checked. Calls must come in order.
  void expect(Seq seq);

  /// This rank has gone on from a call that is not agreed yet, and will have no summary of it.
  void waive(Seq seq) { waived_.insert(seq); }
  bool takeWaiver(Seq seq) { return !waived_.empty() && waived_.erase(seq) != 0; }

  /// Whether this rank has yet to `submit` for a call.
  bool owes(Seq seq) const { return !owed_.empty() && owed_.contains(seq); }

  /// Passes in this rank's summary, or null. `ValuesCleared` follows unless there is a fault.
  void submit(Seq seq, SummaryPtr summary);
  void receive(const Answer& answer) { gather_.receive(answer); }

  /// Clears this call and all before it.
  void clear(Seq last);

  /// On the coordinator, checks the calls whose summaries are in.
  std::optional<Finding> decide();
  bool hasUndecided() const { return gather_.anyOpen(); }

 private:
  Environment& environment_;
  const LaneSpec& spec_;
  Gather gather_;
  std::set<Seq> owed_;
  std::set<Seq> waived_;
  std::set<Seq> held_;    ///< Submitted, and not cleared.
  bool faulted_ = false;  ///< A call was at fault, so no later one is cleared.
};

}  // namespace checked_nccl
