#pragma once

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// What CUDA, NVML and sysfs say of a device that the program has used. See `Gpu::inspect`.
GpuHealth inspectCuda(int device);

}  // namespace checked_nccl
