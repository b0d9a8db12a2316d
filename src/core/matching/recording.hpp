#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "core/call/call.hpp"
#include "core/matching/collectives.hpp"
#include "core/matching/p2p_matcher.hpp"
#include "core/report/trace.hpp"

namespace checked_nccl {

/// Adds up a rank's waits in one lane by site: since the job began, and over the last few minutes.
class WaitLog {
 public:
  explicit WaitLog(Time began) : began_(began), periodStart_(began) {}

  void note(const StepCall& call, Time submitted, Time end) {
    if (end - std::max(submitted, lastEnd_) > kNoise) [[unlikely]] {
      add(call, submitted, end);
    }
    lastEnd_ = end;
  }

  /// For a wait that was timed by itself, and stands for `weight` like it.
  void noteSample(const Call& call, Time waited, std::uint32_t weight, Time now) {
    if (waited > kNoise) {
      count(call, (waited - kNoise) * weight, now);
    }
  }

  /// Its span is left to the caller.
  Waiting whole() const { return summarise({&whole_}); }

  Waiting recent(Time now) const {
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

 private:
  /// This much of each wait is left out, which keeps ranks that are in step off the slow path.
  static constexpr Time kNoise = std::chrono::microseconds(200);
  static constexpr Time kPeriod = std::chrono::minutes(2);

  struct Share {
    SitePtr site;
    Op op = Op::Barrier;
    Time time{};
    std::uint64_t calls = 0;
  };
  struct Totals {
    Time total{};
    std::array<Share, 24> sites;  ///< A new one takes the place of the least, so nothing allocates.

    void add(const Call& call, Time waited) {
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
  };
  struct Step {
    std::uint64_t number = 0;
    Time start{};
    Time longest{};
  };

  [[gnu::noinline]] void add(const StepCall& call, Time submitted, Time end) {
    Time waited = end - std::max(submitted, lastEnd_) - kNoise;
    // DDP works on while its buckets wait. A rank that is as late at each has cost that time once.
    if (call->purpose.gradients != 0 && call.step() != 0) {
      if (step_.number != call.step()) {
        step_ = {call.step(), lastEnd_};
      }
      waited = std::min(waited, end - std::max(submitted, step_.start) - kNoise - step_.longest);
      if (waited <= Time{}) {
        return;
      }
      step_.longest += waited;
    }
    count(*call, waited, end);
  }

  void count(const Call& call, Time waited, Time end) {
    if (const Time start = periodOf(end); start != periodStart_) {
      periodBefore_ = start == periodStart_ + kPeriod ? std::move(period_) : Totals{};
      period_ = {};
      periodStart_ = start;
    }
    whole_.add(call, waited);
    period_.add(call, waited);
  }

  Time periodOf(Time time) const { return time - (time - began_) % kPeriod; }

  static Waiting summarise(const std::vector<const Totals*>& parts) {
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

  const Time began_;
  Time lastEnd_{};  ///< Calls that were open together have waited together, which counts once.
  Step step_;
  Totals whole_;
  Time periodStart_;
  Totals period_;
  Totals periodBefore_;
};

/// Keeps a lane's totals and its finished sends and recvs, for `stats` and traces. No decision uses
/// them.
class LaneRecorder {
 public:
  void count(const Call& call, bool predicted) {
    traffic_.count(call);
    traffic_.predicted += predicted ? 1 : 0;
  }

  /// `last` is the member that the others were waiting for, or kAnyRank.
  void noteAgreed(Time submitted, Rank last, Rank self, Time now) {
    // Calls that were open together have waited together, so that time counts once.
    const Time waited = now - std::max(submitted, std::exchange(lastAgreed_, now));
    if (last == self) {
      ++traffic_.arrivedLast;
    } else if (last != kAnyRank) {
      traffic_.waitedFor[last] += waited;
    }
  }

  void noteFinished(const P2pMatcher::P2p& p2p, std::optional<Time> at) {
    if (p2p.matched && p2p.matchedAt > p2p.submitted) {
      traffic_.waitedFor[p2p.peer] += p2p.matchedAt - p2p.submitted;
    }
    if (pastP2ps_.size() == kTraceLength) {
      pastP2ps_.pop_front();
    }
    pastP2ps_.push(traced(p2p));
    pastP2ps_.back().ended = at;
  }

  /// Null before the first.
  const TracedCall* lastP2p() const { return pastP2ps_.empty() ? nullptr : &pastP2ps_.back(); }

  /// Adds the totals and the sends and recvs to a trace that has the collectives.
  void complete(LaneTrace& trace, const P2pMatcher& matcher) const {
    trace.traffic = traffic_;
    trace.calls.insert(trace.calls.end(), pastP2ps_.begin(), pastP2ps_.end());
    std::size_t listed = 0;
    for (auto open = matcher.p2ps().begin();
         open != matcher.p2ps().end() && ++listed <= kTraceLength; ++open) {
      trace.calls.push_back(traced(open->second));
    }
    std::ranges::stable_sort(trace.calls, {}, &TracedCall::made);
  }

 private:
  static TracedCall traced(const P2pMatcher::P2p& p2p) {
    return {.call = p2p.call,
            .peer = p2p.peer,
            .outcome = p2p.matched ? TracedCall::Outcome::Agreed : TracedCall::Outcome::Open,
            .made = p2p.submitted,
            .agreed = p2p.matched ? std::optional(p2p.matchedAt) : std::nullopt,
            .predicted = p2p.predicted};
  }

  Traffic traffic_;
  RingBuffer<TracedCall> pastP2ps_;
  Time lastAgreed_{};
};

}  // namespace checked_nccl
