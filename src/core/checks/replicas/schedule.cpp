#include "core/checks/replicas/schedule.hpp"

#include <utility>

namespace checked_nccl {

bool isSampled(std::uint64_t count) {
  return count < kSamplePeriod ? std::has_single_bit(count) : count % kSamplePeriod == 0;
}

// A rank whose steps do not come when they are due may be leaving out steps that the others make.
// It samples the weights of the pass itself too, which are the ones that they sample.
std::optional<Moment> Schedule::notePass() {
  now_ = {now_.progress + 1};
  if (!isSampled(now_.progress)) {
    return std::nullopt;
  }
  const bool missed = std::exchange(dueSince_, now_.progress).has_value();
  return late_ || missed ? std::optional(now_) : std::nullopt;
}

// A rank that has left out a step sees twice the usual calls before its next, and counts two. That
// needs a usual number, so the first steps are all sampled. Where the number varies, the estimates
// can part for good, so one step in 100 is also chosen by the calls alone.
void Schedule::noteCalls(std::uint64_t calls) {
  constexpr std::uint64_t kFirstSteps = 4;
  if (calls == now_.progress) {
    return;
  }
  const std::uint64_t gap = calls - now_.progress;
  const bool early = ++advances_ <= kFirstSteps;
  const std::uint64_t steps =
      advances_ <= 2 ? 1 : std::clamp<std::uint64_t>((gap + gap_ / 2) / gap_, 1, kFirstSteps);
  bool due = early || (calls / gap) % kSamplePeriod == 0;
  for (std::uint64_t step = 0; step < steps; ++step) {
    due = isSampled(++estimate_) || due;
  }
  gap_ = gap;
  now_ = {calls};
  dueSince_ = due ? std::optional(calls) : std::nullopt;
}

std::optional<Moment> Schedule::noteStep(std::uint64_t optimizer) {
  const bool lone = std::exchange(progressAtStep_[optimizer], now_.progress) == now_.progress;
  if (const std::optional<std::uint64_t> since = std::exchange(dueSince_, std::nullopt)) {
    late_ = since != now_.progress;
    return now_;
  }
  if (!lone) {
    return std::nullopt;
  }
  ++now_.steps;
  return isSampled(++loneSteps_) ? std::optional(now_) : std::nullopt;
}

}  // namespace checked_nccl
