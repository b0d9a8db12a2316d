#pragma once

#include <boost/unordered/unordered_flat_set.hpp>
#include <mutex>

#include "c10d/checks/tensor_prints.hpp"
#include "runtime/job/job.hpp"

namespace checked_nccl {

/// Samples a rank's own gradients as DDP or FSDP hands them to one group. Thread-safe.
class GradientWatch {
 public:
  /// `channel` must outlive it.
  GradientWatch(Channel& channel, Gpu& gpu);

  /// For a call that has `Purpose::gradients`, before its launch. A pass ends where the same part
  /// of a model comes again.
  [[gnu::noinline]] void note(const Call& call, at::TensorList gradients);

 private:
  void beginPass(const Call& call);

  Channel& channel_;
  Gpu& gpu_;
  std::mutex mutex_;  ///< Guards the rest.
  bool ended_;
  std::uint64_t passes_ = 0;
  boost::unordered_flat_set<std::uint64_t> parts_;  ///< Those of this pass so far.
  std::unique_ptr<TensorPrints> prints_;            ///< Null unless this pass is sampled.
};

}  // namespace checked_nccl
