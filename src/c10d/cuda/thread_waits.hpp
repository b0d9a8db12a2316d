#pragma once

// What a thread's native stack says of its wait for a GPU.

#include "os/thread_states.hpp"

namespace checked_nccl {

/// Whether it is in CUDA, in NCCL or in one of torch's CUDA operators, for however short a time.
bool isInCuda(const std::vector<NativeFrame>& stack);

/// Marks the threads that are in a function of CUDA which waits, and adds for which stream.
void findGpuWaits(ThreadSample& sample);

}  // namespace checked_nccl
