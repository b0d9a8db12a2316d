#pragma once

// A checked backend that does nothing, so that all the time and memory of a call is the checker's.

#include <memory>
#include <numeric>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "c10d/backend/process_group_checked.hpp"
#include "c10d/backend/store_adapter.hpp"

namespace checked_nccl::test {

/// How often the calling thread has called operator new.
std::uint64_t allocations();

class DoNothing final : public c10d::Backend {
 public:
  using Backend::Backend;
  WorkPtr allreduce(Tensors& /*tensors*/, const c10d::AllreduceOptions& /*options*/) override {
    return nullptr;
  }
};

class IdleGpu final : public Gpu {
 public:
  std::optional<c10::Device> current() override { return std::nullopt; }
  bool capturing(c10::Device /*device*/) override { return false; }
  GpuMark mark(c10::Device /*device*/, bool /*timed*/) override { return {alreadyDone(), 1}; }
  std::string identity(c10::Device /*device*/) override { return {}; }
};

/// With `asNccl`, its calls take the path of a GPU's.
inline BackendPtr checkedDoNothing(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   LaunchPolicy policy, bool asNccl) {
  static IdleGpu gpu;
  Ranks members(static_cast<std::size_t>(size));
  std::iota(members.begin(), members.end(), 0);
  const auto job = Job::start(rank, {.policy = {policy}, .launchIsSet = true});
  StoreAdapter adapter(store);
  job->meet(adapter, members, std::chrono::seconds(30));
  return c10::make_intrusive<ProcessGroupChecked>(
      c10::make_intrusive<DoNothing>(rank, size),
      job->open({"0", "", "cpu", members, std::chrono::seconds(60)}),
      BackendTraits{.backendRules = asNccl ? BackendRules::OldNccl : BackendRules::Other,
                    .gpu = &gpu});
}

}  // namespace checked_nccl::test
