#include "os/hardware.hpp"

#include <dlfcn.h>

#include <fstream>

#include "core/base/text.hpp"
#include "os/folders.hpp"

namespace checked_nccl {
namespace {

// From nvml.h.
constexpr int kSuccess = 0;
constexpr int kFunctionNotFound = 13;
constexpr int kGpuIsLost = 15;
constexpr int kUncorrected = 1;
constexpr int kSinceDriverLoad = 0;
constexpr unsigned long long kXidEvent = 0x8;
struct NvmlEvent {
  void* device;
  unsigned long long type;
  unsigned long long data;
  std::array<unsigned, 2> instance;
};

/// The power cap is left out, since busy GPUs reach it all the time.
constexpr auto kThrottlings = std::to_array<std::pair<unsigned long long, const char*>>(
    {{0x60, "heat"}, {0x80, "its power supply"}, {0x8, "its hardware"}});

/// NVIDIA's catalogue lists these among the things that a program can cause.
constexpr std::array kXidsOfPrograms = {8ULL, 13ULL, 31ULL, 43ULL, 45ULL, 69ULL, 109ULL};

template <typename... Arguments>
int nvml(const char* name, Arguments... arguments) {
  static void* const library = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  void* function = library != nullptr ? ::dlsym(library, name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...)
                             : kFunctionNotFound;
}

}  // namespace

HardwareWatch::HardwareWatch(const std::string& pciBusId, std::filesystem::path infiniband)
    : infiniband_(std::move(infiniband)) {
  if (nvml("nvmlInit_v2") != kSuccess ||
      nvml("nvmlDeviceGetHandleByPciBusId_v2", pciBusId.c_str(), &device_) != kSuccess) {
    device_ = nullptr;
  } else if (nvml("nvmlEventSetCreate", &events_) != kSuccess ||
             nvml("nvmlDeviceRegisterEvents", device_, kXidEvent, events_) != kSuccess) {
    events_ = nullptr;
  }
  first_ = read();
}

HardwareWatch::Reading HardwareWatch::read() {
  constexpr int kMostEvents = 64;
  constexpr int kActive = 4;  // The file says "4: ACTIVE".
  Reading reading;
  const auto ask = [&](const char* name, auto... arguments) {
    unsigned long long value = 0;
    const int result =
        device_ != nullptr ? nvml(name, device_, arguments..., &value) : kFunctionNotFound;
    reading.lost = reading.lost || result == kGpuIsLost;
    return result == kSuccess ? std::optional(value) : std::nullopt;
  };
  reading.eccErrors = ask("nvmlDeviceGetTotalEccErrors", kUncorrected, kSinceDriverLoad);
  reading.throttling = ask("nvmlDeviceGetCurrentClocksEventReasons");
  NvmlEvent event{};
  for (int count = 0; events_ != nullptr && count < kMostEvents &&
                      nvml("nvmlEventSetWait_v2", events_, &event, 0U) == kSuccess;
       ++count) {
    xids_.insert(event.data);
  }
  for (const std::filesystem::path& adapter : entriesOf(infiniband_)) {
    for (const std::filesystem::path& folder : entriesOf(adapter / "ports")) {
      if (int state = 0; std::ifstream(folder / "state") >> state) {
        Port& port =
            reading.ports[cat(adapter.filename().string(), ":", folder.filename().string())];
        port.active = state == kActive;
        std::ifstream(folder / "counters/link_downed") >> port.downs;
      }
    }
  }
  return reading;
}

std::vector<HardwareFact> HardwareWatch::changes() {
  const Reading now = read();
  std::vector<HardwareFact> facts;
  if (now.lost) {
    facts.push_back({Blame::Gpu, "NVML has lost it"});
  }
  for (const unsigned long long xid : xids_) {
    facts.push_back({std::ranges::count(kXidsOfPrograms, xid) != 0 ? Blame::Unknown : Blame::Gpu,
                     cat("Xid ", xid)});
  }
  if (first_.eccErrors && now.eccErrors && *now.eccErrors > *first_.eccErrors) {
    facts.push_back(
        {Blame::Gpu, counted(*now.eccErrors - *first_.eccErrors, "uncorrected ECC error")});
  }
  const unsigned long long throttling =
      first_.throttling ? now.throttling.value_or(0) & ~*first_.throttling : 0;
  if (const auto* cause = std::ranges::find_if(
          kThrottlings, [&](auto& own) { return (throttling & own.first) != 0; });
      cause != kThrottlings.end()) {
    facts.push_back({Blame::Unknown, cat("its clocks have been slowed by ", cause->second)});
  }
  for (const auto& [name, before] : first_.ports) {
    const auto port = now.ports.find(name);
    if (before.active && (port == now.ports.end() || !port->second.active)) {
      facts.push_back({Blame::Network, cat("InfiniBand port ", name, " has gone down")});
    } else if (before.active && port->second.downs > before.downs) {
      facts.push_back({Blame::Network, cat("InfiniBand port ", name, " has been down ",
                                           counted(port->second.downs - before.downs, "time"))});
    }
  }
  return facts;
}

}  // namespace checked_nccl
