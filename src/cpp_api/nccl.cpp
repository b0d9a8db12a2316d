#include <c10/cuda/CUDAFunctions.h>

#include <checked_nccl/nccl.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "c10d/cuda/watchdog.hpp"

#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace checked_nccl {

c10::intrusive_ptr<c10d::Backend> makeCheckedNccl(const c10::intrusive_ptr<c10d::Store>& store,
                                                  int rank, int size, GroupOptions options) {
  TORCH_CHECK(c10::cuda::device_count() > 0, "checked_nccl: NCCL needs a GPU, and none was found");
  if (!options.device) {
    options.device = c10::Device(c10::kCUDA, c10::cuda::current_device());
  }
  watchdog::skipAbortBeforeEnding();
  const auto own = Nccl::Options::create();
  own->timeout = options.timeout;
  own->group_name = options.name;
  for (int index = 0; index < size; ++index) {
    const bool listed = std::cmp_less(index, options.ranks.size());
    own->global_ranks_in_group.push_back(static_cast<std::uint64_t>(
        listed ? options.ranks[static_cast<std::size_t>(index)] : index));
  }
  const auto keys = c10::make_intrusive<c10d::PrefixStore>("nccl", store);
  return check(c10::make_intrusive<Nccl>(keys, rank, size, own), store, options);
}

}  // namespace checked_nccl
