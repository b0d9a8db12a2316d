// Device memory, pinned memory and copies.

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>

#include "device.hpp"

namespace softgpu {
namespace {

constexpr std::size_t kArena = std::size_t{64} << 30;
constexpr std::size_t kPage = 4096;
constexpr int kPinned = -1;

char* reserve(int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return static_cast<char*>(::mmap(nullptr, kArena, protection, flags, -1, 0));
}

struct Block {
  std::size_t size;
  int device;
};

struct Memory {
  char* const addresses = reserve(PROT_NONE);
  char* const bytes = reserve(PROT_READ | PROT_WRITE);
  std::atomic<std::size_t> used = 0;

  void add(const void* start, Block block) {
    const std::scoped_lock lock(mutex);
    blocks[static_cast<const char*>(start)] = block;
  }

  std::size_t remove(const void* start) {
    const std::scoped_lock lock(mutex);
    const auto node = blocks.extract(static_cast<const char*>(start));
    return node ? node.mapped().size : 0;
  }

  /// A device, kPinned, or nothing for pageable memory.
  std::optional<int> ownerOf(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    const std::scoped_lock lock(mutex);
    const auto next = blocks.upper_bound(address);
    if (next == blocks.begin()) {
      return std::nullopt;
    }
    const auto& [start, block] = *std::prev(next);
    return address < start + block.size ? std::optional(block.device) : std::nullopt;
  }

  std::mutex mutex;
  std::map<const char*, Block> blocks;
};

Memory& memory() {
  static Memory& instance = *new Memory;
  return instance;
}

}  // namespace

void* backing(const void* address) {
  const auto offset =
      reinterpret_cast<std::size_t>(address) - reinterpret_cast<std::size_t>(memory().addresses);
  return offset < kArena ? memory().bytes + offset : const_cast<void*>(address);
}

}  // namespace softgpu

using namespace softgpu;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (forbiddenByCapture()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  touch();
  const std::size_t rounded = (size / kPage + 1) * kPage;
  if (size >= kArena || memory().used + rounded > kArena) {
    return fail(cudaErrorMemoryAllocation);
  }
  *pointer = memory().addresses + memory().used.fetch_add(rounded);
  memory().add(*pointer, {rounded, currentDevice()});
  return trapped();
}

cudaError_t cudaFree(void* pointer) {
  const cudaError_t error = cudaDeviceSynchronize();
  if (pointer != nullptr && error == cudaSuccess) {
    ::madvise(backing(pointer), memory().remove(pointer), MADV_DONTNEED);
  }
  return error;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  touch();
  *free = *total = std::size_t{16} << 30;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  touch();
  memory().add(pointer, {size, kPinned});
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) { return memory().remove(pointer), cudaSuccess; }

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = std::aligned_alloc(kPage, (size / kPage + 1) * kPage);
  return cudaHostRegister(*pointer, size, flags);
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

cudaError_t cudaFreeHost(void* pointer) {
  const cudaError_t error = cudaDeviceSynchronize();
  memory().remove(pointer);
  std::free(pointer);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::optional<int> owner = memory().ownerOf(pointer);
  *attributes = {};
  attributes->type = !owner              ? cudaMemoryTypeUnregistered
                     : *owner == kPinned ? cudaMemoryTypeHost
                                         : cudaMemoryTypeDevice;
  attributes->device = std::max(owner.value_or(0), 0);
  attributes->devicePointer = owner ? const_cast<void*>(pointer) : nullptr;
  return cudaSuccess;
}

/// Pageable memory is read before the call returns, and waited for when it is written.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  Stream& stream = Stream::of(handle);
  const auto* source = static_cast<const char*>(backing(from));
  if (memory().ownerOf(from)) {
    stream.push([=] { std::memmove(backing(to), source, size); });
  } else {
    stream.push([=, staged = std::vector<char>(source, source + size)] {
      std::memcpy(backing(to), staged.data(), size);
    });
  }
  return memory().ownerOf(to) ? trapped() : stream.synchronize();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  Stream::of(stream).push([=] { std::memset(backing(to), value, size); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}
}
