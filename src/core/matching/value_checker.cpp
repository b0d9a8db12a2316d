#include "core/matching/value_checker.hpp"

#include <algorithm>
#include <utility>

namespace checked_nccl {

void Auditor::expect(Seq seq) {
  owed_.insert(seq);
  if (self_ == judge()) {
    docket_.insert(seq);
  }
}

void Auditor::submit(Seq seq, SummaryPtr summary) {
  if (owed_.erase(seq) == 0 || seq < cleared_) {
    environment_.cleared({lane_, seq});
    return;
  }
  held_.insert(seq);
  const Audit audit{lane_, seq, std::move(summary)};
  if (self_ == judge()) {
    receive(self_, audit);
  } else {
    environment_.send(judge(), audit);
  }
}

void Auditor::receive(Rank from, const Audit& audit) {
  if (audit.seq >= cleared_ && !faulted_) {
    gathered_[audit.seq][from] = audit.summary;
  }
}

void Auditor::clear(Seq end) {
  cleared_ = std::max(cleared_, end);
  while (!held_.empty() && *held_.begin() < cleared_) {
    environment_.cleared({lane_, held_.extract(held_.begin()).value()});
  }
}

std::optional<Auditor::Fault> Auditor::rule() {
  while (!docket_.empty() && !faulted_) {
    const Seq seq = *docket_.begin();
    const Summaries& summaries = gathered_[seq];
    const bool abstained =
        std::ranges::any_of(summaries, [](auto& entry) { return !entry.second; });
    if (!abstained && summaries.size() < members_.size()) {
      break;
    }
    if (auto finding = abstained ? std::nullopt : diagnoseValues(summaries)) {
      faulted_ = true;
      gathered_.clear();
      return Fault{seq, std::move(*finding)};
    }
    docket_.erase(seq);
    gathered_.erase(seq);
    for (const Rank member : members_) {
      if (member != self_) {
        environment_.send(member, Cleared{lane_, seq + 1});
      }
    }
    clear(seq + 1);
  }
  return std::nullopt;
}

}  // namespace checked_nccl
