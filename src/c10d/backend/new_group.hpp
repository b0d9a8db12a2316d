#pragma once

#include <map>

#include "c10d/backend/process_group_checked.hpp"
#include "c10d/cuda/watchdog.hpp"

namespace checked_nccl {

struct InnerBackend {
  c10::DeviceType device;
  std::string name;  ///< Devices whose backends have one name are served by one backend.
  Time timeout;
};

struct GroupRequest {
  std::string name;
  std::string description;
  Ranks members;
  std::size_t index = 0;  ///< This rank's place among the members.
  bool isWorld = false;
  bool met = false;  ///< The running job knows how to reach every member.
  Time timeout = kForever;
  std::shared_ptr<Store> store;
  std::vector<InnerBackend> backends;
  /// The program has made the backends itself. So they cannot block or find a wrong partner any
  /// more, and members may wrap their groups in any order: only a GPU is left to agree on.
  bool backendsExist = false;
  bool firstHostsStore = false;
  bool optional = false;  ///< Some members may lack the checker, and then it goes unchecked.
  std::function<void(const std::string&)> print = printLine;
};

/// One group in the making: `open`, `wrap` each backend, then `finish`; or `abandon` if any step
/// throws. Under CHECKED_NCCL=0 there is no job, and nothing to wrap. For a group that can do
/// without the checker, that can be so after any step. For one thread.
class NewGroup {
 public:
  /// Joins the `running` job and takes its settings, or starts one if that is null.
  NewGroup(GroupRequest request, std::shared_ptr<Job> running);

  const std::shared_ptr<Job>& job() const { return job_; }

  /// Meets the members and opens the channels. NCCL is about to connect on `gpu`, unless a member
  /// is not `ready` for that. Returns whether all are.
  bool open(const std::optional<c10::Device>& gpu, bool ready = true);

  /// The checker of the backend that serves `device`. `traits` has what only the caller knows.
  c10::intrusive_ptr<ProcessGroupChecked> wrap(c10::DeviceType device, BackendPtr inner,
                                               BackendTraits traits = {});

  /// Throws if a backend has not been wrapped.
  void finish();
  void abandon();

 private:
  bool enforced() const { return settings_.policy.enforced(); }
  void orGoUnchecked(FunctionRef<void()> step);
  void meetAndOpen();
  bool agree(const std::optional<c10::Device>& gpu, bool ready);
  std::shared_ptr<Channel> openChannel(const std::string& device, Time timeout, bool checkCreation);
  bool awaitsGloo() const { return glooBlocks_ && channels_.contains("gloo"); }
  std::optional<Startup> startup() const;
  void greet(std::string_view state) const;

  const GroupRequest request_;
  Settings settings_;
  const bool joined_;
  const bool glooBlocks_ = !request_.backendsExist && !glooConnectsLazily();
  std::shared_ptr<Job> job_;
  std::shared_ptr<Channel> agreement_;  ///< Where the members agree to make it, if they do.
  std::optional<OptOut> optOut_;        ///< Until the members have met.
  std::shared_ptr<void> creating_;  ///< This thread's wait in the making, if that is not agreed on.
  std::optional<watchdog::Takeover> takeover_;  ///< While the backends are made, as is the next.
  std::shared_ptr<void> connecting_;
  std::map<std::string, std::shared_ptr<Channel>> channels_;  ///< By the backend's name.
  std::map<std::string, c10::intrusive_ptr<ProcessGroupChecked>> checkers_;
};

}  // namespace checked_nccl
