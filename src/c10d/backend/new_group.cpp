#include "c10d/backend/new_group.hpp"

#include <torch/version.h>

#include "c10d/cuda/watchdog.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {

namespace {

/// Under `observe`: the latest world has said that it is not checked, which goes for its subgroups.
std::atomic<bool> worldUnchecked = false;

}  // namespace

NewGroup::NewGroup(GroupRequest request, Settings settings, std::shared_ptr<Job> running)
    : request_(std::move(request)), settings_(std::move(settings)), joined_(running != nullptr) {
  if (joined_) {
    job_ = settings_.enabled != false ? std::move(running) : nullptr;
    return;
  }
  if (settings_.observes && !request_.isWorld && worldUnchecked) {
    return;
  }
  worldUnchecked = false;
  for (const std::string& warning : settings_.warnings) {
    request_.print("checked_nccl: warning: " + warning);
  }
  unlessObserving([&] {
    if (!settings_.unusable.empty()) {
      throw std::invalid_argument(settings_.unusable);
    }
    if (settings_.enabled != false) {
      settings_.readSuppressions();
      job_ = Job::start(request_.members.at(request_.index), settings_);
    }
  });
}

/// Under `observe`, a step that fails is one warning, and leaves the group unchecked.
void NewGroup::unlessObserving(FunctionRef<void()> step) {
  try {
    return step();
  } catch (const std::exception& error) {
    if (!settings_.observes || interpreter().isInterrupt(error)) {
      throw;
    }
    std::string_view why = firstLine(error.what());
    constexpr std::string_view kMark = "checked_nccl: ";
    why.remove_prefix(why.starts_with(kMark) ? kMark.size() : 0);
    // The first to get here speaks for all. A rank that cannot load the checker has done so.
    const std::string self = cat(request_.members.at(request_.index));
    if (request_.store->claim(cat(kUncheckedKey, job_ ? "/late" : ""), self) == self &&
        !(job_ && request_.store->tryGet({kUncheckedKey}))) {
      say(printable(cat("checked_nccl: warning: this ", joined_ ? "group" : "job",
                        " is not checked: ", why)));
    }
  }
  abandon();
  channels_.clear();
  job_.reset();
  worldUnchecked = worldUnchecked || request_.isWorld;
}

bool NewGroup::open(const std::optional<c10::Device>& gpu, bool ready) {
  if (!settings_.observes) {
    return meetAndAgree(gpu, ready);
  }
  if (job_) {
    unlessObserving([&] {
      meetAndOpen();
      if (awaitsGloo()) {  // Making the backend is then call 0, and a wait like any.
        Observation& observation = *channels_.at("gloo")->observation();
        const CallPtr call = job_->noteCreation(request_.name, request_.members);
        creation_ =
            observation.begin(request_.isWorld ? call : claim(*job_, *request_.store, call));
        creating_ = creation_ ? observation.waitIn(*creation_) : nullptr;
      }
    });
  }
  return true;
}

void NewGroup::meetAndOpen() {
  Carriers carriers{.nccl = false, .gloo = false};
  for (const InnerBackend& backend : request_.backends) {
    (isNccl(dialectOf(backend.name)) ? carriers.nccl : carriers.gloo) = true;
  }
  if (carriers.nccl && !request_.backendsExist && !settings_.observes) {
    watchdog::skipAbortBeforeEnding();
  }
  if (!request_.met) {
    job_->meet(*request_.store, request_.members, request_.timeout, carriers, startup());
  }
  for (const auto& [device, name, timeout] : request_.backends) {
    if (!channels_.contains(name)) {
      // Making a Gloo group usually waits for all its members anyway. Making an NCCL one does not.
      const bool blocks = name == "gloo" && glooBlocks_;
      channels_.emplace(name, openChannel(c10::DeviceTypeName(device, true), timeout, blocks));
    }
  }
}

bool NewGroup::meetAndAgree(const std::optional<c10::Device>& gpu, bool ready) {
  const Ranks& members = request_.members;
  if (!job_) {
    greet("off (CHECKED_NCCL=0)");
    if (request_.isWorld) {  // A rank that has checking on would wait for this one.
      const Rank self = members.at(request_.index);
      meet(*request_.store, settings_.meetingOf(members, self, request_.timeout), nullptr);
    }
    return true;
  }
  meetAndOpen();
  if (!gpu && (request_.isWorld || !awaitsGloo())) {
    if (!request_.isWorld && !request_.backendsExist && channels_.contains("gloo")) {
      claimLate(*job_, *request_.store,
                {request_.name, request_.description, "", members, request_.timeout, true},
                job_->noteCreation(request_.name, members));
    }
    return true;
  }
  // A backend cannot be woken while it connects, so the members first agree in another lane.
  agreement_ = openChannel("", request_.timeout, true);
  Store& store = *request_.store;
  CallPtr creation = claim(*job_, store, job_->noteCreation(request_.name, members));
  if (gpu && ready) {
    const GpuClaim own{Gpu::cuda().identity(*gpu), gpu->str()};
    creation = claimGpu(*job_, store, agreement_->group(), own, creation);
  }
  Call call = *creation;
  call.creation.gpuChoice = ready ? GpuChoice::Chosen : GpuChoice::NotChosen;
  agreement_->runBlocking(std::make_shared<const Call>(std::move(call)), [] {});
  const bool allReady = agreement_->allChoseGpu();
  agreement_->close(std::nullopt);
  return allReady;
}

c10::intrusive_ptr<ProcessGroupChecked> NewGroup::wrap(c10::DeviceType device, BackendPtr inner,
                                                       BackendTraits traits) {
  const auto backend = std::ranges::find(request_.backends, device, &InnerBackend::device);
  TORCH_INTERNAL_ASSERT(job_ && backend != request_.backends.end());
  const std::string& name = backend->name;
  if (!checkers_.contains(name)) {
    // Not every backend has a name of its own, but "nccl" is registered for different ones.
    traits.dialect = dialectOf(isNccl(dialectOf(name)) ? inner->getBackendName() : name);
    traits.device = device;
    traits.store = isNccl(traits.dialect) ? request_.store : nullptr;
    const bool nameUnclaimed = traits.store && !request_.isWorld && !agreement_ &&
                               !request_.backendsExist && request_.members.size() > 1;
    checkers_.emplace(name, c10::make_intrusive<ProcessGroupChecked>(
                                std::move(inner), channels_.at(name), std::move(traits)));
    if (nameUnclaimed) {
      checkers_.at(name)->checker().gpuPath().claimNameLate(request_.name, request_.description);
    }
  }
  return checkers_.at(name);
}

void NewGroup::finish() {
  creating_.reset();
  unlessObserving([&] {
    for (const auto& [name, channel] : channels_) {
      TORCH_CHECK(checkers_.contains(name), "checked_nccl: torch ", TORCH_VERSION, " made the ",
                  name, " backend where it cannot be wrapped, so the group would not be checked");
    }
  });
  if (job_) {
    greet(settings_.observes ? "on, and only observes" : "on");
  }
  if (job_ && creation_) {
    channels_.at("gloo")->observation()->end(*creation_);
  } else if (awaitsGloo() && !settings_.observes) {  // A member that left before all had connected
                                                     // would break Gloo for the rest.
    channels_.at("gloo")->runBlocking(job_->noteCreation(request_.name, request_.members), [] {});
  }
}

void NewGroup::abandon() {
  const std::optional<Raised> raised = interpreter().raised();
  creating_.reset();
  if (agreement_) {
    agreement_->close(raised);
  }
  for (const auto& [name, channel] : channels_) {
    channel->close(raised);
  }
}

std::shared_ptr<Channel> NewGroup::openChannel(const std::string& device, Time timeout,
                                               bool checkCreation) {
  std::shared_ptr<Channel> channel = job_->open(
      {request_.name, request_.description, device, request_.members, timeout, checkCreation});
  TORCH_CHECK(channel, "checked_nccl: the group's lane could not be opened");
  return channel;
}

std::optional<Startup> NewGroup::startup() const {
  if (!request_.isWorld) {
    return std::nullopt;
  }
  const char* call = request_.backendsExist                 ? "checked_nccl::check"
                     : request_.description == "default_pg" ? "init_process_group"
                                                            : "the making of this group";
  return Startup{call, request_.firstHostsStore, interpreter().site()};
}

void NewGroup::greet(std::string_view state) const {
  std::vector<std::string> shown;
  // Gloo can take CUDA tensors too, which few programs mean it to.
  std::vector<std::string> unlikely;
  for (const auto& [device, name, timeout] : request_.backends) {
    (device != c10::kCPU && name == "gloo" ? unlikely : shown)
        .push_back(cat(c10::DeviceTypeName(device, true), " over ", printable(name)));
  }
  if (!joined_ && request_.index == 0) {
    request_.print(
        cat("checked_nccl: checking is ", state, ": ", join(shown.empty() ? unlikely : shown)));
  }
}

}  // namespace checked_nccl
