#pragma once

#include <map>
#include <optional>
#include <set>

#include "core/protocol/environment.hpp"
#include "core/protocol/gather.hpp"
#include "core/protocol/summary.hpp"
#include "core/report/report.hpp"

namespace checked_nccl {

using Summaries = std::map<Rank, SummaryPtr>;

/// The values of a call, given every member's summary, are wrong or not what the program meant.
std::optional<Finding> diagnoseValues(const Summaries& summaries);

/// Holds back the value-checked collectives of one lane until their values have been cleared.
///
/// Every member sends its summary to the first member, the coordinator, which clears the calls in
/// order. A call for which any member has no summary is cleared unchecked.
class ValueChecker {
 public:
  /// `spec` must outlive it.
  ValueChecker(Environment& environment, Peers& peers, const LaneSpec& spec)
      : environment_(environment),
        spec_(spec),
        gather_(peers, {Topic::Kind::Values, spec.id},
                {.members = &spec.members,
                 .fanOut = spec.members.size(),
                 .endsRound = [](const Content& own) { return !std::get<SummaryPtr>(own); }}) {}

  /// All members want this call's values checked. Calls must come in order.
  void expect(Seq seq) {
    owed_.insert(seq);
    if (!gather_.isDecided({seq})) {
      gather_.expect({seq});
    }
  }

  /// This rank has gone on from a call that is not agreed yet, and will have no summary of it.
  void waive(Seq seq) { waived_.insert(seq); }
  bool takeWaiver(Seq seq) { return !waived_.empty() && waived_.erase(seq) != 0; }

  /// Whether this rank has yet to `submit` for a call.
  bool owes(Seq seq) const { return !owed_.empty() && owed_.contains(seq); }

  /// Passes in this rank's summary, or null. `ValuesPassed` follows unless there is a fault.
  void submit(Seq seq, SummaryPtr summary) {
    if (owed_.erase(seq) == 0 || gather_.isDecided({seq})) {
      return environment_.notify({Event::Type::ValuesPassed, {spec_.id, seq}});
    }
    held_.insert(seq);
    gather_.answer({seq}, std::move(summary));
  }

  void receive(const Answer& answer) { gather_.receive(answer); }

  /// Clears this call and all before it.
  void clear(Seq last) {
    gather_.decide({.round = {last}});
    while (!held_.empty() && *held_.begin() <= last) {
      environment_.notify(
          {Event::Type::ValuesPassed, {spec_.id, held_.extract(held_.begin()).value()}});
    }
  }

  /// On the coordinator, checks the calls whose summaries are in.
  std::optional<Finding> decide() {
    while (const auto result = faulted_ ? std::nullopt : gather_.take()) {
      Summaries summaries;
      for (const auto& [rank, content] : result->answers) {
        summaries[rank] = std::get<SummaryPtr>(content);
      }
      const bool skipped =
          std::ranges::any_of(summaries, [](auto& entry) { return !entry.second; });
      if (auto finding = skipped ? std::nullopt : diagnoseValues(summaries)) {
        faulted_ = true;
        finding->seq = result->round.number;
        return finding;
      }
      clear(result->round.number);
    }
    return std::nullopt;
  }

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
