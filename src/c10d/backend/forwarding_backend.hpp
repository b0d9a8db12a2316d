#pragma once

// The methods of Backend, which depend on the version of torch.

#include <atomic>
#include <mutex>
#include <utility>

#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// torch reads this from the wrapper, through a method that is not virtual.
template <typename From, typename To>
void copyRendezvousChoice(const From& from, To& to) {
  if constexpr (requires { from.getUsePgForSymmMemRendezvous(); }) {
    to.setUsePgForSymmMemRendezvous(from.getUsePgForSymmMemRendezvous());
  }
}

/// Passes to an inner backend every method that concerns no check.
///
/// Declined on purpose: `supportsReconfigure`, `get_reconfigure_handle` and `reconfigure`, which
/// change a group's members in place.
/// Reached through their older names: `all_gather_single`, `all_gather_single_coalesced`,
/// `reduce_scatter_single`, `reduce_scatter_single_coalesced`, `all_to_all_single` and
/// `gather_into_tensor`.
class ForwardingBackend : public c10d::Backend {
 public:
  explicit ForwardingBackend(BackendPtr inner)
      : Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {
    copyRendezvousChoice(*inner_, *this);
  }

  const BackendPtr& inner() const { return inner_; }

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return inner_->getBackendName(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return inner_->getBackendOptions(); }
  bool supportsSplitting() const override { return inner_->supportsSplitting(); }
  bool supportsCoalescing() const override { return inner_->supportsCoalescing(); }
  bool supportsTimeEstimation() const override { return inner_->supportsTimeEstimation(); }
  void setSequenceNumberForGroup() override { inner_->setSequenceNumberForGroup(); }
  uint64_t getSequenceNumberForGroup() override { return inner_->getSequenceNumberForGroup(); }
  void waitForPendingWorks() override { inner_->waitForPendingWorks(); }
  void enableCollectivesTiming() override { inner_->enableCollectivesTiming(); }
  c10d::ErrorType getError() override { return inner_->getError(); }
  std::shared_ptr<c10::Allocator> getMemAllocator() override { return inner_->getMemAllocator(); }

  bool supportsTensorAlloc(c10::DeviceIndex device) override {
    return inner_->supportsTensorAlloc(device);
  }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return inner_->allocateTensor(size, options);
  }
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override {
    auto copy = hook;
    inner_->registerOnCompletionHook(std::move(hook));
    onCompletionHook_ = std::move(copy);  // For `hasHooks`, which is not virtual.
  }

#ifdef HAS_Backend_setGroupUid
  void setGroupUid(const std::string& uid) override {
    Backend::setGroupUid(uid);
    inner_->setGroupUid(uid);
  }
#endif
#ifdef HAS_Backend_suspend
  void suspend() override { inner_->suspend(); }
  void resume() override { inner_->resume(); }
#endif
#ifdef HAS_Backend_getMemoryStats
  std::unordered_map<std::string, uint64_t> getMemoryStats() override {
    return inner_->getMemoryStats();
  }
#endif
#ifdef HAS_Backend_setBoundDeviceId
  std::optional<at::Device> getBoundDeviceId() const override { return inner_->getBoundDeviceId(); }
  void setBoundDeviceId(std::optional<at::Device> device) override {
    inner_->setBoundDeviceId(device);
  }
#endif
#ifdef HAS_Backend_isInitialized
  bool isInitialized() override { return inner_->isInitialized(); }
#endif
#ifdef HAS_Backend_collectivesTimingEnabled
  bool collectivesTimingEnabled() const override { return inner_->collectivesTimingEnabled(); }
#endif
#ifdef HAS_Backend_new_window
  bool supportsWindow() const override { return inner_->supportsWindow(); }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override {
    return inner_->new_window(tensor);
  }
#endif
#ifdef HAS_Backend_supportsAbortHooks
  bool supportsAbortHooks() const override { return inner_->supportsAbortHooks(); }
#endif
#ifdef HAS_Backend_registerAbortHook
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    inner_->registerAbortHook(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override { inner_->unregisterAbortHook(id); }
#endif

#ifdef HAS_Backend_registerCompletionHook
  bool supportsCompletionHooks() const override { return inner_->supportsCompletionHooks(); }
  void registerCompletionHook(int64_t id, c10d::CompletionHook hook) override {
    inner_->registerCompletionHook(id, std::move(hook));
  }
  void unregisterCompletionHook(int64_t id) override { inner_->unregisterCompletionHook(id); }
#endif

 protected:
  /// Copies what torch sets through methods that are not virtual, and so only on the wrapper.
  void passSettingsInward() {
    if (settingsPassed_.load(std::memory_order_acquire)) [[likely]] {
      return;
    }
    std::call_once(passing_, [&] {
      inner_->setGroupUid(getGroupUid());
      inner_->setGroupDesc(getGroupDesc());
      if (getBoundDeviceId() != inner_->getBoundDeviceId() && getBoundDeviceId()) {
        inner_->setBoundDeviceId(getBoundDeviceId());
      }
      settingsPassed_ = true;
    });
  }

  BackendPtr inner_;

 private:
  std::once_flag passing_;
  std::atomic<bool> settingsPassed_ = false;  ///< Quicker to read than `passing_`.
};

/// The description that torch gives the child of a split, where its options carry one.
template <typename Options>
std::string descriptionOf(const Options& options) {
  if constexpr (requires { options.group_desc; }) {
    return options.group_desc;
  } else {
    return {};
  }
}

}  // namespace checked_nccl
