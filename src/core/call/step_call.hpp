#pragma once

#include <utility>

#include "core/call/call.hpp"

namespace checked_nccl {

/// A call as it is made in one step of training. The step is kept out of the `Call`, so that one
/// serves every step.
class StepCall {
 public:
  StepCall(CallPtr call = {}, std::uint64_t step = 0) : call_(std::move(call)), step_(step) {}

  /// Its purpose may lack the step, so it is not to be shown.
  const CallPtr& shared() const { return call_; }
  const Call& operator*() const { return *call_; }
  const Call* operator->() const { return call_.get(); }

  std::uint64_t step() const { return step_; }

  CallPtr whole() const {
    if (!call_ || call_->purpose.stepAt == 0) {
      return call_;
    }
    Call call = *call_;
    call.purpose.addStep(step_);
    return std::make_shared<const Call>(std::move(call));
  }

 private:
  CallPtr call_;
  std::uint64_t step_;
};

}  // namespace checked_nccl
