#pragma once

#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// Passes to an inner Work the methods that only some versions have.
class ForwardingWork : public c10d::Work {
 public:
  using Work::Work;

#ifdef HAS_Work_getTimeout
  std::chrono::milliseconds getTimeout() const override {
    const WorkPtr work = launched();
    return work ? work->getTimeout() : c10d::kUnsetTimeout;
  }
#endif
#ifdef HAS_Work_hasFutureResult
  bool hasFutureResult() const override { return makesFutures() || launched()->hasFutureResult(); }
#endif

 protected:
  /// Null until the launch.
  virtual WorkPtr launched() const = 0;
  virtual bool makesFutures() const { return true; }
};

}  // namespace checked_nccl
