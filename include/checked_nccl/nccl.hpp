#pragma once

// Needs the target checked_nccl::nccl, which is built with -DCHECKED_NCCL_CUDA=ON.

#include <checked_nccl/checked_nccl.hpp>

#pragma GCC visibility push(default)

namespace checked_nccl {

/// Makes a ProcessGroupNCCL and checks it. Without `options.device`, it uses the current GPU.
c10::intrusive_ptr<c10d::Backend> makeCheckedNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, GroupOptions options = {});

}  // namespace checked_nccl

#pragma GCC visibility pop
