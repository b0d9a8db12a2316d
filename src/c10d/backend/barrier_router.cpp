#include "c10d/backend/barrier_router.hpp"

#include "c10d/backend/process_group_checked.hpp"
#include "core/base/hash.hpp"

namespace checked_nccl {

std::optional<c10::Device> BarrierRouter::ownGpu(const c10d::BarrierOptions& options) {
  const BackendTraits& traits = gpu_->checker().traits();
  const Job& job = *gpu_->channel()->job();
  const std::optional<c10::Device> device =
      options.device_ids.empty()
          ? traits.gpu->chosen(job.rank())
          : c10::Device(traits.device, static_cast<c10::DeviceIndex>(options.device_ids.front()));
  if (!device || device->index() == taken_) {
    return std::nullopt;
  }
  // Apart from the claims of collectives, since the program may yet move to another GPU.
  const Id claims = hashOf(gpu_->channel()->group(), std::string_view("barrier"));
  if (firstOnGpu(job, *traits.store, claims, {traits.gpu->identity(*device)}) != job.rank()) {
    taken_ = device->index();
    return std::nullopt;
  }
  return device;
}

WorkPtr BarrierRouter::barrier(c10d::BarrierOptions options) {
  if (gpu_->checker().gpuPath().usedByAll()) {
    // As Gloo's barrier would.
    interpreter().unlocked([&] { cpu_->channel()->cpu().awaitOwnCalls(); });
  } else {
    const std::optional<c10::Device> own = ownGpu(options);
    c10d::BarrierOptions onCpu{.timeout = options.timeout, .asyncOp = options.asyncOp};
    WorkPtr work = cpu_->ownBarrier(onCpu, own ? GpuChoice::Chosen : GpuChoice::NotChosen);
    if (own && work) {
      work->wait();
    }
    if (!own || !cpu_->channel()->allChoseGpu()) {
      return work;
    }
    options.device_ids = {own->index()};  // NCCL would guess it from the rank.
  }
  if (options.device && options.device->is_cpu()) {
    options.device = gpu_->checker().traits().gpu->current();
  }
  return gpu_->ownBarrier(options, GpuChoice::Unasked);
}

}  // namespace checked_nccl
