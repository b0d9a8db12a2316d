#include "core/checks/values/value_checker.hpp"

namespace checked_nccl {

ValueChecker::ValueChecker(Environment& environment, Peers& peers, const LaneSpec& spec)
    : environment_(environment),
      spec_(spec),
      gather_(peers, {Topic::Kind::Values, spec.id},
              {.members = &spec.members,
               .fanOut = spec.members.size(),
               .endsRound = [](const Content& own) { return !std::get<SummaryPtr>(own); }}) {}

void ValueChecker::expect(Seq seq) {
  owed_.insert(seq);
  if (!gather_.isDecided({seq})) {
    gather_.expect({seq});
  }
}

void ValueChecker::submit(Seq seq, SummaryPtr summary) {
  if (owed_.erase(seq) == 0 || gather_.isDecided({seq})) {
    return environment_.notify({Event::Type::ValuesCleared, {spec_.id, seq}});
  }
  held_.insert(seq);
  gather_.answer({seq}, std::move(summary));
}

void ValueChecker::clear(Seq last) {
  gather_.decide({.round = {last}});
  while (!held_.empty() && *held_.begin() <= last) {
    environment_.notify(
        {Event::Type::ValuesCleared, {spec_.id, held_.extract(held_.begin()).value()}});
  }
}

std::optional<Finding> ValueChecker::decide() {
  while (const auto result = faulted_ ? std::nullopt : gather_.take()) {
    Summaries summaries;
    for (const auto& [rank, content] : result->answers) {
      summaries[rank] = std::get<SummaryPtr>(content);
    }
    const bool skipped = std::ranges::any_of(summaries, [](auto& entry) { return !entry.second; });
    if (auto finding = skipped ? std::nullopt : diagnoseValues(summaries)) {
      faulted_ = true;
      finding->seq = result->round.number;
      return finding;
    }
    clear(result->round.number);
  }
  return std::nullopt;
}

}  // namespace checked_nccl
