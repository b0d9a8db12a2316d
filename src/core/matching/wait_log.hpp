#pragma once

#include <array>

#include "core/call/step_call.hpp"
#include "core/report/waiting.hpp"

namespace checked_nccl {

/// Adds up a rank's waits in one lane by site: since the job began, and over the last few minutes.
class WaitLog {
 public:
  explicit WaitLog(Time began) : began_(began), periodStart_(began) {}

  void note(const StepCall& call, Time posted, Time end) {
    if (end - std::max(posted, lastEnd_) > kNoise) [[unlikely]] {
      add(call, posted, end);
    }
    lastEnd_ = end;
  }

  /// Its span is left to the caller.
  Waiting whole() const { return summarise({&whole_}); }
  Waiting recent(Time now) const;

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

    void add(const Call& call, Time waited);
  };
  struct Step {
    std::uint64_t number = 0;
    Time start{};
    Time longest{};
  };

  [[gnu::noinline]] void add(const StepCall& call, Time posted, Time end);
  Time periodOf(Time time) const { return time - (time - began_) % kPeriod; }
  static Waiting summarise(const std::vector<const Totals*>& parts);

  const Time began_;
  Time lastEnd_{};  ///< Calls that were open together have waited together, which counts once.
  Step step_;
  Totals whole_;
  Time periodStart_;
  Totals period_;
  Totals periodBefore_;
};

}  // namespace checked_nccl
