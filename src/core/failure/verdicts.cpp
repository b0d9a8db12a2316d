#include "core/failure/verdicts.hpp"

#include "core/base/check.hpp"
#include "core/base/ranks.hpp"

namespace checked_nccl {

ReportPtr Verdicts::failureOf(Id group) const {
  const auto found = failedGroups_.find(group);
  return found != failedGroups_.end() ? found->second : jobFailure_;
}

void Verdicts::propose(Verdict verdict, FunctionRef<bool(Rank)> usable, Time patience, Time now) {
  // A report that a rank has left with is only being passed on.
  if (std::ranges::none_of(peers_.departures(), [&](const auto& entry) {
        const StatusPtr& farewell = entry.second.farewell;
        return farewell && farewell->cause && farewell->cause->id == verdict.report->id;
      })) {
    authored_.insert(verdict.report->id);
  }
  verdict.audience = sorted(std::move(verdict.audience));
  std::erase_if(verdict.audience, [&](Rank rank) { return peers_.gone(rank); });
  const auto arbiter = std::ranges::find_if(verdict.audience, usable);
  if (arbiter == verdict.audience.end() || *arbiter == peers_.self()) {
    arbitrate(std::move(verdict), now);
  } else {
    environment_.send(*arbiter, verdict);
    proposals_.emplace(now + patience, std::move(verdict));
  }
}

void Verdicts::impose(Verdict verdict, bool author, Time now) {
  if (author) {
    authored_.insert(verdict.report->id);
  }
  arbitrate(std::move(verdict), now);
}

void Verdicts::receive(const Verdict& verdict, Time now) {
  if (verdict.audience.empty()) {
    peers_.spread(verdict, peers_.presentOf(verdict.onward));
    lanes_.poll(now);
    apply(verdict, now);
  } else {
    arbitrate(verdict, now);
  }
}

void Verdicts::tick(Time now) {
  while (!proposals_.empty() && now >= proposals_.begin()->first) {
    Verdict verdict = std::move(proposals_.extract(proposals_.begin()).mapped());
    if (!failureOf(verdict.groups.back())) {
      RARE_BRANCH("an arbiter is silent, so the author passes its verdict on");
      arbitrate(std::move(verdict), now);
    }
  }
}

void Verdicts::arbitrate(Verdict verdict, Time now) {
  for (const Id group : verdict.groups) {
    if (ReportPtr earlier = failureOf(group)) {
      verdict.report = std::move(earlier);
    }
  }
  const Ranks audience = peers_.presentOf(std::exchange(verdict.audience, {}));
  const Ranks reliable = without(audience, std::exchange(verdict.silent, {}));
  peers_.spread(verdict, reliable);
  for (const Rank rank : without(audience, reliable)) {
    environment_.send(rank, verdict);
  }
  if (!verdict.wholeJob) {  // After an internal error, polling may be what throws.
    lanes_.poll(now);
  }
  apply(verdict, now);
}

void Verdicts::apply(const Verdict& verdict, Time now) {
  bool fresh = verdict.wholeJob && !jobFailure_;
  for (const Id group : verdict.groups) {
    fresh = (!jobFailure_ && failedGroups_.try_emplace(group, verdict.report).second) || fresh;
  }
  if (fresh) {
    jobFailure_ = verdict.wholeJob ? verdict.report : nullptr;
    own_.noteActivity();
    const bool author = authored_.erase(verdict.report->id) != 0;
    environment_.notify(
        {author ? Event::Type::Authored : Event::Type::Reported, {}, verdict.report});
  }
  for (auto& [id, lane] : lanes_) {
    // A second verdict can stop a call that the first let finish, when its values are wrong.
    const bool subject = id == verdict.subject.lane && !verdict.subject.transfer;
    const ReportPtr report = failureOf(lane.spec().group);
    if (report && (!lane.failed() || subject || verdict.wholeJob)) {
      lane.fail(report, subject ? verdict.subject.number : 0, now);
    }
  }
}

}  // namespace checked_nccl
