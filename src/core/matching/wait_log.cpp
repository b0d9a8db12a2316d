#include "core/matching/wait_log.hpp"

namespace checked_nccl {

void WaitLog::Totals::add(const Call& call, Time waited) {
  total += waited;
  auto* share = std::ranges::find_if(
      sites, [&](const Share& own) { return own.site && own.site->path == call.site->path; });
  if (share == sites.end()) {
    share = std::ranges::min_element(sites, {}, &Share::time);
    *share = {call.site, call.op};
  }
  share->time += waited;
  ++share->calls;
}

void WaitLog::add(const StepCall& call, Time posted, Time end) {
  Time waited = end - std::max(posted, lastEnd_) - kNoise;
  // DDP works on while its buckets wait. A rank that is as late at each has cost that time once.
  if (call->purpose.gradients != 0 && call.step() != 0) {
    if (step_.number != call.step()) {
      step_ = {call.step(), lastEnd_};
    }
    waited = std::min(waited, end - std::max(posted, step_.start) - kNoise - step_.longest);
    if (waited <= Time{}) {
      return;
    }
    step_.longest += waited;
  }
  if (const Time start = periodOf(end); start != periodStart_) {
    periodBefore_ = start == periodStart_ + kPeriod ? std::move(period_) : Totals{};
    period_ = {};
    periodStart_ = start;
  }
  whole_.add(*call, waited);
  period_.add(*call, waited);
}

Waiting WaitLog::recent(Time now) const {
  const Time since = std::max(began_, periodOf(now) - kPeriod);
  std::vector<const Totals*> parts;
  if (periodStart_ >= since) {
    parts.push_back(&period_);
  }
  if (periodStart_ - kPeriod >= since) {
    parts.push_back(&periodBefore_);
  }
  Waiting waiting = summarise(parts);
  waiting.span = std::max(now - since, waiting.total);  // A wait counts where it has ended.
  return waiting;
}

Waiting WaitLog::summarise(const std::vector<const Totals*>& parts) {
  constexpr std::size_t kMostListed = 4;
  Waiting waiting;
  for (const Totals* part : parts) {
    waiting.total += part->total;
    for (const Share& share : part->sites) {
      if (!share.site) {
        continue;
      }
      const std::string where = fullPlace(share.site->stack);
      const auto same = std::ranges::find(waiting.sites, where, &Waiting::AtSite::place);
      Waiting::AtSite& site = same != waiting.sites.end()
                                  ? *same
                                  : waiting.sites.emplace_back(Waiting::AtSite{where, share.op});
      site.time += share.time;
      site.calls += share.calls;
    }
  }
  std::ranges::sort(waiting.sites, std::greater{}, &Waiting::AtSite::time);
  waiting.sites.resize(std::min(waiting.sites.size(), kMostListed));
  return waiting;
}

}  // namespace checked_nccl
