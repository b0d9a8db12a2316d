#pragma once

#include <atomic>
#include <optional>

#include "c10d/backend/forwarding_backend.hpp"

namespace checked_nccl {

class ProcessGroupChecked;

/// Takes the barriers of a group that has NCCL beside a CPU backend, and stands in for one that has
/// NCCL alone. There a barrier connects NCCL, and programs rely on that. But a job here may have no
/// use for a GPU, or fewer of them than ranks.
///
/// So barriers run on the CPU, and carry each rank's `GpuChoice`, until every member has a GPU of
/// its own or all have made a collective on one. From then on they run on NCCL.
class BarrierRouter {
 public:
  BarrierRouter(ProcessGroupChecked& cpu, ProcessGroupChecked& gpu) : cpu_(&cpu), gpu_(&gpu) {}

  /// One of the two is being destroyed.
  void dissolve() { whole_ = false; }
  bool whole() const { return whole_; }

  WorkPtr barrier(c10d::BarrierOptions options);

 private:
  std::optional<c10::Device> ownGpu(const c10d::BarrierOptions& options);

  ProcessGroupChecked* const cpu_;
  ProcessGroupChecked* const gpu_;
  std::atomic<bool> whole_ = true;
  std::atomic<c10::DeviceIndex> taken_ = -1;  ///< A GPU that another member has claimed first.
};

}  // namespace checked_nccl
