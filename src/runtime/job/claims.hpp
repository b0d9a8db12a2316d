#pragma once

// What members claim in the store: a group's name, and a GPU each.

#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"
#include "runtime/job/job.hpp"

namespace checked_nccl {

struct GpuClaim {
  std::string identity;  ///< Equal for ranks that cannot be in one group. Empty for no claim.
  std::string name;      ///< "cuda:0"
};

/// Returns the `new_group` call, marked invalid if other ranks have made a different group under
/// the same name. Their inner backends would find each other in the store.
inline CallPtr claim(Job& job, Store& store, const CallPtr& creation) {
  const std::string value =
      cat(hashOf(creation->creation.members), " ", rankList(creation->creation.members));
  Call call = *creation;
  const std::string key = cat("checked_nccl/", job.rendezvousId(), "/members");
  if (const std::string first = store.claim(key, value); first != value) {
    call.argumentError.why =
        cat("other ranks made this group of ", first.substr(first.find(' ') + 1));
  }
  return std::make_shared<const Call>(std::move(call));
}

/// Makes that claim late, for a group whose backend looks in the store only when it is first
/// used. If it fails, this throws the report that the group's making would have had.
inline void claimLate(Job& job, Store& store, const ChannelSpec& spec, const CallPtr& creation) {
  if (CallPtr call = claim(job, store, creation); !call->argumentError.why.empty()) {
    const std::shared_ptr<Channel> channel = job.open(spec);
    try {
      channel->runBlocking(std::move(call), [] {});
    } catch (const std::exception&) {
      channel->close(std::nullopt);
      throw;
    }
    channel->close(std::nullopt);
  }
}

/// Returns the rank that was the first to claim this GPU under this number.
inline Rank firstOnGpu(const Job& job, Store& store, Id group, const GpuClaim& gpu) {
  const std::string key = cat("checked_nccl/", group, "/gpu/", gpu.identity);
  return gpu.identity.empty() ? job.rank() : std::stoi(store.claim(key, cat(job.rank())));
}

/// Returns `call`, marked invalid if another member of the group has claimed the same GPU.
inline CallPtr claimGpu(Job& job, Store& store, Id group, const GpuClaim& gpu, CallPtr call) {
  const Rank first = firstOnGpu(job, store, group, gpu);
  if (first == job.rank()) {
    return call;
  }
  Call clash = *call;
  clash.argumentError.why =
      cat("rank ", job.rank(), " uses the same GPU as rank ", first, ", its ", gpu.name);
  clash.argumentError.remedy =
      "NCCL needs a GPU for each rank. Call torch.cuda.set_device(local_rank) before making "
      "tensors, and start no more ranks on a host than it has GPUs.";
  return std::make_shared<const Call>(std::move(clash));
}

}  // namespace checked_nccl
