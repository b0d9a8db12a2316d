#pragma once

#include <cstdint>
#include <memory>

namespace checked_nccl {

/// Tells whether a GPU has got past some point, without waiting for it.
class GpuProgress {
 public:
  enum class State : std::uint8_t { Pending, Done, Failed };

  virtual ~GpuProgress() = default;

  /// Calls into the GPU's driver, which can hang, so the monitor never asks.
  virtual State poll() = 0;
};

/// What is known of a launch that returned before its work was done.
struct GpuLaunch {
  std::shared_ptr<GpuProgress> progress;  ///< Null where its end cannot be learnt.
  std::uint64_t stream = 0;  ///< Launches with the same one run in turn. 0 if not known.
  bool batched = false;      ///< It reaches the GPU only at the end of its batch.
};

}  // namespace checked_nccl
