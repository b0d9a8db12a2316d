#pragma once

#include "c10d/describe/torch_types.hpp"
#include "core/base/types.hpp"

namespace checked_nccl {

/// Passes to an inner Work the methods that only ask about it.
class ForwardingWork : public c10d::Work {
 public:
  using Work::Work;

  int sourceRank() const override { return launched() ? launched()->sourceRank() : -1; }
  float getDuration() const override {
    return launched() ? launched()->getDuration() : Work::getDuration();
  }

#ifdef HAS_Work_getTimeout
  std::chrono::milliseconds getTimeout() const override {
    return launched() ? launched()->getTimeout() : c10d::kUnsetTimeout;
  }
#endif
#ifdef HAS_Work_hasFutureResult
  bool hasFutureResult() const override { return makesFutures() || launched()->hasFutureResult(); }
#endif

 protected:
  static std::optional<Time> limitOf(std::chrono::milliseconds timeout) {
    return timeout > kNoTimeout ? std::optional(clampedTime(timeout)) : std::nullopt;
  }

  /// Null until the launch.
  virtual WorkPtr launched() const = 0;
  virtual bool makesFutures() const { return true; }
};

}  // namespace checked_nccl
