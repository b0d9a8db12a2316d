// The module is built without a CUDA toolkit, so it looks up the few CUDA functions that torch does
// not offer for any device. docs/nccl.md lists what is assumed of them.

#include "c10d/gpu.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "core/hash.hpp"
#include "core/ring.hpp"
#include "core/text.hpp"
#include "transport/fork_guard.hpp"
#include "transport/host.hpp"

namespace checked_nccl {
namespace {

constexpr int kRelaxedCaptureMode = 2;

template <typename Function>
Function* lookUp(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? reinterpret_cast<Function*>(::dlsym(handle, name)) : nullptr;
}

struct Runtime {
  /// c10::cuda::CUDAStream::stream(). That class consists of a c10::Stream.
  void* (*handleOf)(const c10::Stream*) =
      lookUp<void*(const c10::Stream*)>("libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
  int (*isCapturing)(void*, int*) = lookUp<int(void*, int*)>("libc10_cuda.so",
                                                             "cudaStreamIsCapturing");
  int (*exchangeCaptureMode)(int*) = lookUp<int(int*)>("libc10_cuda.so",
                                                       "cudaThreadExchangeStreamCaptureMode");
};

const Runtime& runtime() {
  static const Runtime functions;
  return functions;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// NCCL also reads its variables from files.
bool configuredInFile(std::string_view name) {
  for (const std::string& path : {variable("NCCL_CONF_FILE"), variable("HOME") + "/.nccl.conf",
                                  std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name)) {
        return true;
      }
    }
  }
  return false;
}

/// Hands out objects again once all their other users have dropped them, oldest first.
template <typename T>
class Pool {
 public:
  std::shared_ptr<T> take() {
    constexpr std::size_t kMostKept = 4096;
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<T> taken;
    if (!items_.empty() && (items_.front().use_count() == 1 || items_.size() == kMostKept)) {
      taken = items_.front().use_count() == 1 ? std::move(items_.front()) : nullptr;
      items_.pop_front();
      std::atomic_thread_fence(std::memory_order_acquire);
    }
    items_.push(taken ? std::move(taken) : std::make_shared<T>());
    return items_.back();
  }

 private:
  std::mutex mutex_;
  Ring<std::shared_ptr<T>> items_;
};

class EventMarker final : public Marker {
 public:
  void record(const c10::Stream& stream) {
    if (!event_ || event_->device() != stream.device()) {
      event_.emplace(stream.device_type());
    }
    event_->record(stream);
  }

  State poll() override {
    // In the default mode, a query from any thread would invalidate a capture on any other.
    int mode = kRelaxedCaptureMode;
    runtime().exchangeCaptureMode(&mode);
    const auto restore = c10::make_scope_exit([&] { runtime().exchangeCaptureMode(&mode); });
    try {
      const c10::DeviceGuard guard(event_->device());
      return event_->query() ? State::Done : State::Pending;
    } catch (const c10::Error&) {  // The program gets the same error from its next CUDA call.
      return State::Failed;
    }
  }

 private:
  std::optional<c10::Event> event_;
};

struct ResultMarker final : Marker {
  State poll() override {
    if (!result || !result->completed()) {
      return result ? State::Pending : State::Done;
    }
    const bool success =
        !result->hasError() && result->constValue().isInt() &&
        result->constValue().toInt() == static_cast<int>(c10d::WorkResult::SUCCESS);
    return success ? State::Done : State::Failed;
  }

  c10::intrusive_ptr<c10::ivalue::Future> result;
};

class CudaGpu final : public Gpu {
 public:
  std::optional<c10::Device> current() override {
    if (!cudaFunctionsFound() || !at::detail::getCUDAHooks().hasCUDA()) {
      return std::nullopt;
    }
    const c10::Device device = c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
    return at::detail::getCUDAHooks().hasPrimaryContext(device.index()) ? std::optional(device)
                                                                        : std::nullopt;
  }

  bool capturing(c10::Device device) override {
    if (!device.is_cuda() || !cudaFunctionsFound()) {
      return true;
    }
    const c10::DeviceGuard guard(device);  // The default stream is that of the current device.
    const c10::Stream stream = currentStream(device);
    int status = 0;
    return runtime().isCapturing(runtime().handleOf(&stream), &status) != 0 || status != 0;
  }

  Launched mark(c10::Device device) override {
    const c10::Stream stream = currentStream(device);
    std::shared_ptr<EventMarker> marker = perProcess<Pool<EventMarker>>().take();
    marker->record(stream);
    return {std::move(marker), stream.hash()};
  }

  std::string identity(c10::Device device) override {
    constexpr const char* kSharing = "NCCL_MULTI_RANK_GPU_ENABLE";
    const auto find = lookUp<int(int*, int)>("libcuda.so.1", "cuDeviceGet");
    const auto uuidOf = lookUp<int(char*, int)>("libcuda.so.1", "cuDeviceGetUuid_v2");
    const bool allowed = (!variable(kSharing).empty() && variable(kSharing) != "0") ||
                         configuredInFile(kSharing) || configuredInFile("NCCL_HOSTID");
    int handle = 0;
    std::array<char, 16> uuid{};
    if (allowed || !device.is_cuda() || !device.has_index() || find == nullptr ||
        uuidOf == nullptr || find(&handle, device.index()) != 0 ||
        uuidOf(uuid.data(), handle) != 0) {
      return {};
    }
    return cat(
        hashOf(std::string_view(uuid.data(), uuid.size()), hostName(), variable("NCCL_HOSTID")));
  }

 private:
  static c10::Stream currentStream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }
};

}  // namespace

Gpu& Gpu::cuda() { return perProcess<CudaGpu>(); }

bool cudaFunctionsFound() {
  return runtime().handleOf != nullptr && runtime().isCapturing != nullptr &&
         runtime().exchangeCaptureMode != nullptr;
}

std::shared_ptr<Marker> markerFor(c10d::Work& work) {
  // With blocking waits there is no watchdog, and so nothing to complete the future.
  static const bool kWatched = std::ranges::all_of(
      std::array{"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"},
      [](const char* name) { return variable(name).empty() || variable(name) == "0"; });
  try {
    if (auto result = kWatched ? work.getFutureResult() : nullptr) {
      std::shared_ptr<ResultMarker> marker = perProcess<Pool<ResultMarker>>().take();
      marker->result = std::move(result);
      return marker;
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it has no such future.
  }
  return nullptr;
}

const std::shared_ptr<Marker>& doneMarker() {
  static const auto* const marker = new std::shared_ptr<Marker>(std::make_shared<ResultMarker>());
  return *marker;
}

}  // namespace checked_nccl
