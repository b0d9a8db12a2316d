#include "c10d/cuda/health.hpp"

#include "c10d/cuda/runtime.hpp"
#include "os/fork_guard.hpp"
#include "os/hardware.hpp"
#include "os/threads.hpp"

namespace checked_nccl {
namespace {

/// Of an error after which the process can use the GPU no more. Nothing for any other.
std::optional<Blame> blameFor(int error) {
  switch (error) {
    case 700:  // An illegal address.
    case 710:  // An assert.
    case 714:  // From here on: a stack, an instruction or an address that no sound kernel has.
    case 715:
    case 716:
    case 717:
    case 718:
      return Blame::Program;
    case 214:  // ECC.
    case 220:  // NVLink.
      return Blame::Gpu;
    case 46:   // The device is unavailable.
    case 226:  // A bad access to a peer's memory, or a hardware's error.
    case 702:  // A kernel has been cut off.
    case 719:  // A kernel has failed.
    case 999:
      return Blame::Unknown;
    default:
      return std::nullopt;
  }
}

/// Asks a `HardwareWatch` on a worker, and waits only a moment for it.
class HardwareNews {
 public:
  std::vector<HardwareFact> of(const std::string& pciBusId) {
    constexpr Time kLife = std::chrono::milliseconds(50);
    std::unique_lock lock(mutex_);
    Latest& latest = latest_[pciBusId];
    if (monotonicNow() >= latest.at + kLife && !std::exchange(latest.asking, true)) {
      queue_.run(
          [this, &latest, pciBusId] {
            latest.watch ? void() : void(latest.watch.emplace(pciBusId));
            std::vector<HardwareFact> facts = latest.watch->changes();
            const std::scoped_lock own(mutex_);
            latest.facts = std::move(facts);
            latest.at = monotonicNow();
            latest.asking = false;
          },
          2 * kLife);
    }
    lock.unlock();
    queue_.await();
    lock.lock();
    return latest.facts;
  }

 private:
  struct Latest {
    std::optional<HardwareWatch> watch;  ///< The queue's own.
    std::vector<HardwareFact> facts;
    Time at{};
    bool asking = false;
  };

  std::mutex mutex_;
  std::map<std::string, Latest> latest_;
  SerialQueue queue_{Task::Gpu};
};

}  // namespace

// This calls the runtime itself, since torch's functions would throw the error that is asked for.
GpuHealth inspectCuda(int device) {
  std::array<char, 32> bus{};
  runtime().pciBusId(bus.data(), bus.size() - 1, device);
  GpuHealth health{.device = cat("cuda:", device, bus.front() != 0 ? ", PCI " : "", bus.data())};
  int error = runtime().setDevice(device);
  const RelaxedCapture relaxed;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  error = error != 0 ? error : runtime().queryStream(reinterpret_cast<void*>(kThreadsOwnStream));
  runtime().takeLastError();
  if (const std::optional<Blame> blame = blameFor(error)) {
    health.fault = {error, runtime().errorText(error), *blame};
  }
  health.facts = perProcess<HardwareNews>().of(bus.data());
  return health;
}

}  // namespace checked_nccl
