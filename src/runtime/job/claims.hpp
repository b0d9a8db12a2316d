#pragma once

// What members claim in the store: a group's name, and a GPU each.

#include "runtime/job/job.hpp"

namespace checked_nccl {

struct GpuClaim {
  std::string identity;  ///< Equal for ranks that cannot be in one group. Empty for no claim.
  std::string name;      ///< "cuda:0"
};

/// Returns the `new_group` call, marked invalid if other ranks have made a different group under
/// the same name. Their inner backends would find each other in the store.
CallPtr claim(Job& job, Store& store, const CallPtr& creation);

/// Makes that claim late, for a group whose backend looks in the store only when it is first
/// used. If it fails, this throws the report that the group's making would have had.
void claimLate(Job& job, Store& store, const ChannelSpec& spec, const CallPtr& creation);

/// Returns the rank that was the first to claim this GPU under this number.
Rank firstOnGpu(const Job& job, Store& store, Id group, const GpuClaim& gpu);

/// Returns `call`, marked invalid if another member of the group has claimed the same GPU.
CallPtr claimGpu(Job& job, Store& store, Id group, const GpuClaim& gpu, CallPtr call);

}  // namespace checked_nccl
