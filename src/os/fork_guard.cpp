#include "os/fork_guard.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace checked_nccl {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<int> descriptors;
};

std::atomic<unsigned> generation = 0;

Registry& registry();

void inChild() {
  Registry& state = registry();
  for (const int descriptor : state.descriptors) {
    ::close(descriptor);
  }
  state.descriptors.clear();
  ++generation;
  state.mutex.unlock();
}

Registry& registry() {
  static Registry* const state = [] {
    auto* made = new Registry;
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, inChild);
    return made;
  }();
  return *state;
}

/// Forks are counted from when the library is loaded.
[[maybe_unused]] const Registry& loaded = registry();

}  // namespace

void guardDescriptor(int descriptor) {
  ::fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(registry().mutex);
  registry().descriptors.insert(descriptor);
}

void releaseDescriptor(int descriptor) {
  const std::scoped_lock lock(registry().mutex);
  registry().descriptors.erase(descriptor);
}

[[gnu::hot]] unsigned forkGeneration() { return generation.load(std::memory_order_relaxed); }

}  // namespace checked_nccl
