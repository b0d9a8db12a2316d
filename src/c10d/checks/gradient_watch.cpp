#include "c10d/checks/gradient_watch.hpp"

#include "core/checks/replicas/schedule.hpp"

namespace checked_nccl {

GradientWatch::GradientWatch(Channel& channel, Gpu& gpu)
    : channel_(channel),
      gpu_(gpu),
      ended_(channel.policy().replicas == ReplicaPolicy::Off || channel.members().size() < 2) {}

void GradientWatch::note(const Call& call, at::TensorList gradients) {
  const std::scoped_lock lock(mutex_);
  if (ended_) {
    return;
  }
  if (passes_ == 0 || !parts_.insert(call.purpose.gradients).second) {
    beginPass(call);
  }
  const auto readable = [&](const at::Tensor& tensor) {
    return isPrintable(tensor) && canSampleOn(gpu_, tensor.device());
  };
  if (!prints_ || call.marks.unchecked || !std::ranges::all_of(gradients, readable)) {
    return prints_.reset();
  }
  try {
    for (const at::Tensor& tensor : gradients) {
      prints_->add(tensor, {.key = parts_.size()}, false);
    }
    prints_->send(false);
  } catch (const std::exception& error) {
    channel_.noteGap(lostSample("the gradients", error));
    ended_ = true;
    prints_.reset();
    channel_.sampling().submit(kGradients, nullptr);
  }
}

void GradientWatch::beginPass(const Call& call) {
  Sampling& sampling = channel_.sampling();
  prints_ ? sampling.submit(kGradients, std::move(prints_)) : sampling.collect();
  parts_.clear();
  parts_.insert(call.purpose.gradients);
  if (isSampled(++passes_) && sampling.wanted(kGradients)) {
    const std::string& model = call.purpose.model;
    prints_ = std::make_unique<TensorPrints>(gpu_);
    prints_->sample() = {.occasion = Occasion::Gradients,
                         .mark = {{passes_}},
                         .subject = model.empty() ? "an FSDP model" : "DDP model " + model,
                         .site = call.site};
  }
}

}  // namespace checked_nccl
