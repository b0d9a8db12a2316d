#include "c10d/cuda/thread_waits.hpp"

#include "c10d/cuda/gpu.hpp"

namespace checked_nccl {
namespace {

bool startsWithAny(const std::string& text, std::initializer_list<std::string_view> beginnings) {
  return std::ranges::any_of(beginnings,
                             [&](auto beginning) { return text.starts_with(beginning); });
}

/// Nothing unless the thread waits for a GPU. Else the stream, or 0 if that is not known.
std::optional<std::uint64_t> awaitedStream(std::int64_t thread,
                                           const std::vector<c10::Device>& devices) {
  const std::vector<NativeFrame> stack = nativeStackOf(thread, false);
  const auto in = [&](std::initializer_list<std::string_view> functions) {
    return std::ranges::any_of(
        stack, [&](auto& frame) { return startsWithAny(frame.function, functions); });
  };
  const bool forAll = in({"cudaDeviceSynchronize", "cudaFree"});
  // A launch waits once the GPU's queue is full.
  const bool forOne =
      in({"cudaStreamSynchronize", "cudaMemcpy", "cudaLaunchKernel", "__cudaLaunchKernel"});
  if (!forAll && !forOne && !in({"cudaEventSynchronize", "cuLaunchKernel"})) {
    return std::nullopt;
  }
  // Only an operator is sure to mean the thread's current stream. Which device is current cannot
  // be asked from a signal's handler.
  const bool inOperator = std::ranges::count(stack, "libtorch_cuda.so", &NativeFrame::library) != 0;
  std::uint64_t stream = forAll && devices.size() == 1 ? kAllStreams : 0;
  if (!forAll && forOne && inOperator && devices.size() == 1) {
    interruptThread(thread, [&] { stream = Gpu::cuda().currentStream(devices.front()); });
  }
  return stream;
}

}  // namespace

bool isInCuda(const std::vector<NativeFrame>& stack) {
  return std::ranges::any_of(stack, [](const NativeFrame& frame) {
    return startsWithAny(frame.library, {"libcuda.", "libcudart.", "libnccl.", "libtorch_cuda."});
  });
}

void findGpuWaits(ThreadSample& sample) {
  const std::vector<c10::Device> devices = Gpu::cuda().devicesInUse();
  if (devices.empty()) {
    return;
  }
  const bool anyBackward = std::ranges::any_of(sample.threads, &ThreadState::inBackward);
  const std::vector<std::int64_t> ids = anyBackward ? threadIds() : std::vector<std::int64_t>{};
  const auto autograd =
      std::ranges::find(ids, cat("pt_autograd_", +devices.back().index()), threadNameOf);
  const std::optional<std::uint64_t> ofBackward =
      autograd != ids.end() ? awaitedStream(*autograd, devices) : std::nullopt;
  for (ThreadState& thread : sample.threads) {
    std::optional<std::uint64_t> stream;
    if (thread.id != 0 && (thread.madeCalls || !thread.daemon)) {
      stream = awaitedStream(thread.id, devices);
    }
    stream = stream || !thread.inBackward ? stream : ofBackward;
    if (stream) {
      thread.blockedOn = BlockedOn::Gpu;
      thread.stream = *stream;
    }
  }
  // The frames of a hook that autograd's thread runs are listed without an id.
  if (ofBackward && std::ranges::count(sample.threads, 0, &ThreadState::id) == 1) {
    std::erase_if(sample.threads, [](const ThreadState& thread) { return thread.id == 0; });
  }
}

}  // namespace checked_nccl
