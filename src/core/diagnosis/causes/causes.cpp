#include "core/diagnosis/causes/causes.hpp"

#include <array>
#include <utility>

#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {

void addCause(const StuckCall& stuck, Finding& finding) {
  // Those with the strongest evidence come first. One cause is enough, and it replaces the general
  // advice, unless that is about something which the ranks' being out of step cannot explain.
  constexpr std::array kCauses = {
      blameNcclRules,     blameThreads, blameTraining,    blameFeature, blameGroups,
      blameMessageCounts, blameOddCall, blameFewerPasses, blameBranch,  blameOwnRules};
  noteBranches(stuck, finding);
  const std::vector<Sentence> general = std::exchange(finding.helps, {});
  const bool found =
      std::ranges::any_of(kCauses, [&](auto blame) { return blame(stuck, finding); });
  if (!found || info(finding.marked).helpsAtAnySite || finding.kind == Kind::Callsite) {
    append(finding.helps, general);
  }
}

}  // namespace checked_nccl
