#pragma once

// The settings of the watchdog in torch's NCCL backends. They read them as they are made.

#include <algorithm>
#include <chrono>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch_features.hpp>

#include "runtime/enforce/torch_variables.hpp"

namespace checked_nccl::watchdog {

/// The values of TORCH_NCCL_ASYNC_ERROR_HANDLING: what is done at a timeout or an error.
enum class Handling : std::uint8_t { Nothing, AbortAndEnd, Abort, End };

inline Handling handling() {
  return static_cast<Handling>(
      c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"},
                       static_cast<int>(Handling::End)));
}

/// With blocking waits there is none, and so nothing completes a Work's result future.
inline bool exists() {
  return !c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
}

inline bool enforcesTimeouts() {
  return !exists() || handling() != Handling::Nothing ||
         c10d::getCvarBool({"TORCH_NCCL_DESYNC_DEBUG", "NCCL_DESYNC_DEBUG"}, false);
}

/// The least that it waits, for the flight recorder's dumps, between a timeout and ending the
/// process. An abort, which would release partial results, is not trusted to wait.
inline std::chrono::milliseconds grace() {
  constexpr int kDefault = 15'000;
  const int wait = c10d::getCvarInt({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"}, kDefault);
  const int either = std::min(wait, c10d::getCvarInt({"TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC"}, wait));
  return std::chrono::milliseconds(exists() && handling() == Handling::End ? either : 0);
}

/// torchrun asks for an abort before the process is ended. In between, a thread that was waiting
/// for the GPU would go on with a partial result, and so would its peers'. So backends that are
/// made from now on get torch's own default, which only ends the process.
inline void skipAbortBeforeEnding() {
  if (handling() == Handling::AbortAndEnd) {
    setTorchVariable("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3");
  }
}

/// The watchdogs of the backends that are made during its life leave a failure to the checker.
///
/// One that had seen a peer's death, or an error of CUDA, would end the process even after the
/// program has recovered, and on the new backend hold up the abort until then. And a dump of its
/// own, which any rank can set off on all, crashes a process that is exiting.
class Takeover {
 public:
  /// Whether torch would act otherwise.
  static bool isNeeded() { return exists() && handling() != Handling::Nothing; }

 private:
  const ScopedTorchVariable handling_{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"};
  const ScopedTorchVariable cudaErrors_{"TORCH_NCCL_RETHROW_CUDA_ERRORS", "0"};
#ifdef HAS_try_dump_fr_trace_file
  const ScopedTorchVariable dumps_{"TORCH_FR_DUMP_ON_TIMEOUT", "0"};
#else
  const ScopedTorchVariable dumps_{"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"};
#endif
};

}  // namespace checked_nccl::watchdog
