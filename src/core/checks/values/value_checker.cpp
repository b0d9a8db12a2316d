#include "core/checks/values/value_checker.hpp"

#include <algorithm>
#include <utility>

namespace checked_nccl {

void ValueChecker::expect(Seq seq) {
  owed_.insert(seq);
  if (self_ == decider()) {
    undecided_.insert(seq);
  }
}

void ValueChecker::submit(Seq seq, SummaryPtr summary) {
  if (owed_.erase(seq) == 0 || seq < cleared_) {
    environment_.notify({Event::Type::ValuesCleared, {lane_, seq}});
    return;
  }
  held_.insert(seq);
  const SubmitValues values{lane_, seq, std::move(summary)};
  if (self_ == decider()) {
    receive(self_, values);
  } else {
    environment_.send(decider(), values);
  }
}

void ValueChecker::receive(Rank from, const SubmitValues& values) {
  if (values.seq >= cleared_ && !faulted_) {
    gathered_[values.seq][from] = values.summary;
  }
}

void ValueChecker::clear(Seq end) {
  cleared_ = std::max(cleared_, end);
  while (!held_.empty() && *held_.begin() < cleared_) {
    environment_.notify(
        {Event::Type::ValuesCleared, {lane_, held_.extract(held_.begin()).value()}});
  }
}

std::optional<ValueChecker::Fault> ValueChecker::decide() {
  while (!undecided_.empty() && !faulted_) {
    const Seq seq = *undecided_.begin();
    const Summaries& summaries = gathered_[seq];
    const bool skipped = std::ranges::any_of(summaries, [](auto& entry) { return !entry.second; });
    if (!skipped && summaries.size() < members_.size()) {
      break;
    }
    if (auto finding = skipped ? std::nullopt : diagnoseValues(summaries)) {
      faulted_ = true;
      gathered_.clear();
      return Fault{seq, std::move(*finding)};
    }
    undecided_.erase(seq);
    gathered_.erase(seq);
    for (const Rank member : members_) {
      if (member != self_) {
        environment_.send(member, ValuesCleared{lane_, seq + 1});
      }
    }
    clear(seq + 1);
  }
  return std::nullopt;
}

}  // namespace checked_nccl
