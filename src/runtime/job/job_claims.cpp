// What members claim in the store: a group's name, and a GPU each.

#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

CallPtr Job::noteCreation(const std::string& name, Ranks members) {
  auto call = std::make_shared<const Call>(
      Call{.op = Op::NewGroup, .creation = {std::move(members)}, .site = interpreter().site()});
  const Lock lock(mutex_);
  node_.noteCreation(name, call);
  return call;
}

CallPtr Job::claim(Store& store, const CallPtr& creation) {
  const std::string value =
      cat(hashOf(creation->creation.members), " ", rankList(creation->creation.members));
  Call call = *creation;
  Lock lock(mutex_);
  const std::string key = cat("checked_nccl/", meeting_, "/members");
  lock.unlock();
  if (const std::string first = store.claim(key, value); first != value) {
    call.flaw.why = cat("other ranks made this group of ", first.substr(first.find(' ') + 1));
  }
  return std::make_shared<const Call>(std::move(call));
}

void Job::claimLate(Store& store, const ChannelSpec& spec, const CallPtr& creation) {
  if (CallPtr call = claim(store, creation); !call->flaw.why.empty()) {
    const std::shared_ptr<Channel> channel = open(spec);
    try {
      channel->runBlocking(std::move(call), [] {});
    } catch (const std::exception&) {
      channel->close(std::nullopt);
      throw;
    }
  }
}

Rank Job::firstOnGpu(Store& store, Id group, const GpuClaim& gpu) const {
  const std::string key = cat("checked_nccl/", group, "/gpu/", gpu.identity);
  return gpu.identity.empty() ? rank() : std::stoi(store.claim(key, cat(rank())));
}

CallPtr Job::claimGpu(Store& store, Id group, const GpuClaim& gpu, CallPtr call) {
  const Rank first = firstOnGpu(store, group, gpu);
  if (first == rank()) {
    return call;
  }
  Call clash = *call;
  clash.flaw.why = cat("rank ", rank(), " uses the same GPU as rank ", first, ", its ", gpu.name);
  clash.flaw.remedy =
      "NCCL needs a GPU for each rank. Call torch.cuda.set_device(local_rank) before making "
      "tensors, and start no more ranks on a host than it has GPUs.";
  return std::make_shared<const Call>(std::move(clash));
}

}  // namespace checked_nccl
