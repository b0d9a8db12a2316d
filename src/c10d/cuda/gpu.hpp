#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <string>

#include "c10d/describe/torch_types.hpp"
#include "core/base/types.hpp"
#include "runtime/gpu/gpu_progress.hpp"

namespace checked_nccl {

/// All that the checker asks of a GPU. None of it waits for one. Tests have a GPU of their own.
class Gpu {
 public:
  /// CUDA's, through the libraries that torch has loaded. Where it has none, it knows nothing.
  static Gpu& cuda();

  virtual ~Gpu() = default;

  /// Whether it can be asked at all. The functions that CUDA's needs are found without a GPU.
  virtual bool isKnown() { return true; }

  /// The calling thread's device, unless the program has yet to use it.
  virtual std::optional<c10::Device> current() = 0;

  /// `current`, unless that may be only the default device, which the program has yet to change.
  virtual std::optional<c10::Device> chosen(Rank /*rank*/) { return current(); }

  /// Those that the program has used.
  virtual std::vector<c10::Device> devicesInUse() { return {}; }

  /// Runs `work` on a thread that is not the program's. It leaves no context on another device, and
  /// disturbs no capture.
  virtual void visit(c10::Device /*device*/, FunctionRef<void()> work) { work(); }

  /// Names the capture that the device's current stream is in; 0 if none is known.
  virtual std::uint64_t captureId(c10::Device /*device*/) { return 0; }

  /// Whether work on the device's current stream is recorded into a graph, or may be.
  virtual bool capturing(c10::Device device) = 0;

  /// Marks the end of the work that is on the device's current stream. Not while capturing.
  virtual GpuMark mark(c10::Device device, bool timed) = 0;

  /// Names that stream. It calls nothing of CUDA's.
  virtual std::uint64_t currentStream(c10::Device /*device*/) { return 1; }

  /// On a thread that is not the program's. The first call notes the state of the hardware.
  virtual GpuHealth inspect(c10::Device /*device*/) { return {}; }

  /// Equal for two ranks that NCCL would refuse to put in one group. Empty if that is not known.
  virtual std::string identity(c10::Device device) = 0;
};

/// Follows one of NCCL's async Works without keeping it, or its tensors, alive. Null if it cannot.
std::shared_ptr<GpuProgress> progressOf(c10d::Work& work);

/// For work that is over.
const std::shared_ptr<GpuProgress>& alreadyDone();

}  // namespace checked_nccl
