#include "c10d/backend/new_group.hpp"

#include <torch/version.h>

#include "core/base/text.hpp"
#include "runtime/job/startup.hpp"

namespace checked_nccl {

namespace {

/// The latest world has said that it goes unchecked, which holds for its subgroups.
std::atomic<bool> worldUnchecked = false;

/// The store outlives an attempt to run the job, so the key names the attempt: by torchrun's
/// count of restarts, and by this rank's count of its own tries. unchecked.py makes the same one.
std::string optOutKey(Store& store, std::size_t index) {
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  const std::string stem = cat("checked_nccl/unchecked/", restarts != nullptr ? restarts : "0");
  return cat(stem, "/", store.count(cat(stem, "/tries/", index)));
}

}  // namespace

NewGroup::NewGroup(GroupRequest request, std::shared_ptr<Job> running)
    : request_(std::move(request)),
      settings_(running ? running->settings() : Settings::fromEnvironment()),
      joined_(running != nullptr),
      job_(std::move(running)) {
  if (!enforced() && !joined_ && !request_.isWorld && worldUnchecked) {
    return;
  }
  orGoUnchecked([&] {
    if (!request_.met && (request_.optional || !enforced())) {
      constexpr Time kUsual = std::chrono::seconds(10);
      const Time maxWait =
          request_.optional ? std::min(settings_.stall, kUsual) : std::max(settings_.stall, kUsual);
      optOut_ = {std::min(maxWait, request_.timeout / 2),
                 optOutKey(*request_.store, request_.index)};
    }
    if (joined_) {
      return;
    }
    worldUnchecked = worldUnchecked && request_.optional;
    if (!settings_.unusable.empty()) {
      throw std::invalid_argument(settings_.unusable);
    }
    if (settings_.enabled != false) {
      settings_.readSuppressions();
      job_ = Job::start(request_.members.at(request_.index), settings_);
    }
  });
}

/// If the step fails and the group can do without the checker, one member says so.
void NewGroup::orGoUnchecked(FunctionRef<void()> step) {
  try {
    return step();
  } catch (const std::exception& error) {
    if ((enforced() && dynamic_cast<const NotAllCame*>(&error) == nullptr) ||
        interpreter().isInterrupt(error)) {
      throw;
    }
    std::string_view why = firstLine(error.what());
    constexpr std::string_view kMark = "checked_nccl: ";
    why.remove_prefix(why.starts_with(kMark) ? kMark.size() : 0);
    // The first to get here speaks for all. A rank that cannot load the checker has done so.
    if (const std::string self = cat(request_.index);
        !optOut_ || request_.store->claim(optOut_->key, self) == self) {
      Finding finding = warning(
          "not_checked"_finding,
          cat(joined_ || request_.optional ? cat("group \"", request_.name, "\"") : "this job",
              " is not checked: ", why));
      finding.kind = Kind::Unchecked;
      finding.severity = request_.optional ? Severity::Notice : Severity::Warning;
      announceAlone(settings_, std::move(finding));
    }
  }
  abandon();
  channels_.clear();
  job_.reset();
  worldUnchecked = worldUnchecked || (request_.isWorld && !request_.optional);
}

bool NewGroup::open(const std::optional<c10::Device>& gpu, bool ready) {
  if (settings_.enabled == false) {
    greet("off (CHECKED_NCCL=0)");
    if (request_.isWorld) {  // A rank that has checking on would wait for this one.
      const Rank self = request_.members.at(request_.index);
      RendezvousRequest rendezvous =
          settings_.rendezvousOf(request_.members, self, request_.timeout);
      rendezvous.announce = [&](Finding finding) { announceAlone(settings_, std::move(finding)); };
      meet(*request_.store, rendezvous, nullptr);
    }
  } else if (job_) {
    orGoUnchecked([&] { meetAndOpen(); });
  }
  for (const std::string& text : joined_ ? std::vector<std::string>{} : settings_.warnings) {
    const Finding finding = warning("setting"_finding, text);
    job_ ? job_->announce(finding) : announceAlone(settings_, finding);
  }
  if (job_ && !enforced() &&
      awaitsGloo()) {  // Making the backend is then call 0, and a wait like any.
    const CallPtr call = job_->noteCreation(request_.name, request_.members);
    creating_ =
        channels_.at("gloo")->follow(request_.isWorld ? call : claim(*job_, *request_.store, call));
  }
  const bool allReady = !job_ || !enforced() || agree(gpu, ready);
  connecting_ = job_ && gpu && allReady ? job_->noteConnecting() : nullptr;
  return allReady;
}

void NewGroup::meetAndOpen() {
  Carriers carriers{.nccl = false, .gloo = false};
  for (const InnerBackend& backend : request_.backends) {
    (isNccl(backendRulesOf(backend.name)) ? carriers.nccl : carriers.gloo) = true;
  }
  if (carriers.nccl && !request_.backendsExist && enforced()) {
    watchdog::skipAbortBeforeEnding();
    // Without CHECKED_NCCL_EXIT_S, only the watchdog ends a rank that no error can reach.
    if (watchdog::Takeover::isNeeded() && settings_.exitAfter != Time{}) {
      takeover_.emplace();
    }
  }
  if (!request_.met) {
    job_->meet(*request_.store, request_.members, enforced() ? request_.timeout : optOut_->maxWait,
               carriers, startup(), optOut_);
    optOut_.reset();
  }
  for (const auto& [device, name, timeout] : request_.backends) {
    if (!channels_.contains(name)) {
      // Making a Gloo group usually waits for all its members anyway. Making an NCCL one does not.
      const bool blocks = name == "gloo" && glooBlocks_;
      channels_.emplace(name, openChannel(c10::DeviceTypeName(device, true), timeout, blocks));
    }
  }
}

bool NewGroup::agree(const std::optional<c10::Device>& gpu, bool ready) {
  const Ranks& members = request_.members;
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
    traits.backendRules =
        backendRulesOf(isNccl(backendRulesOf(name)) ? inner->getBackendName() : name);
    traits.device = device;
    traits.takenOver = takeover_ && isNccl(traits.backendRules);
    traits.store = isNccl(traits.backendRules) ? request_.store : nullptr;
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
  takeover_.reset();
  connecting_.reset();
  creating_.reset();
  orGoUnchecked([&] {
    for (const auto& [name, channel] : channels_) {
      TORCH_CHECK(checkers_.contains(name), "checked_nccl: torch ", TORCH_VERSION, " made the ",
                  name, " backend where it cannot be wrapped, so the group would not be checked");
    }
  });
  if (job_) {
    greet(enforced() ? "on" : "on, and only observes");
  }
  // A member that left before all had connected would break Gloo for the rest.
  if (awaitsGloo() && enforced()) {
    channels_.at("gloo")->runBlocking(job_->noteCreation(request_.name, request_.members), [] {});
  }
}

void NewGroup::abandon() {
  const std::optional<Raised> raised = interpreter().raised();
  takeover_.reset();
  connecting_.reset();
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
    std::vector<CoverageRow> rows;
    for (const auto& [name, channel] : channels_) {
      append(rows, channel->coverage());
    }
    rows.empty() ? void() : request_.print("checked_nccl: " + join(describe(rows), "; "));
  }
}

}  // namespace checked_nccl
