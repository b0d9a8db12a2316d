#pragma once

#include <unistd.h>

#include "os/signals.hpp"
#include "runtime/channel/completions.hpp"

namespace checked_nccl {

/// Finds the threads that sleep on the futures of a lane's calls, as DDP's does. Such a wait never
/// enters this library, but the kernel knows what a thread sleeps on.
class FutureWaits {
 public:
  explicit FutureWaits(const Completions& completions) : open_(completions.open()) {}

  /// The calls whose own threads sleep on their futures.
  std::vector<const Completions::Open*> awaited() const {
    constexpr std::size_t kMostProbed = 64;
    std::vector<const Completions::Open*> calls;
    std::map<std::int64_t, std::uintptr_t> sleepers;
    std::size_t probed = 0;
    for (auto entry = open_.begin(); entry != open_.end() && ++probed <= kMostProbed; ++entry) {
      const Operation& operation = *entry->second.operation;
      const std::span<const std::byte> future = operation.future();
      if (future.empty()) {
        continue;
      }
      const auto [sleeper, fresh] = sleepers.try_emplace(operation.thread());
      sleeper->second = fresh ? sleepAddress(operation.thread()) : sleeper->second;
      if (sleeper->second - reinterpret_cast<std::uintptr_t>(future.data()) < future.size()) {
        calls.push_back(&entry->second);
      }
    }
    return calls;
  }

  /// While the main thread sleeps on one, lets Ctrl-C end that future.
  void tick() {
    const auto oldest = open_.empty() ? std::nullopt : std::optional(open_.begin()->first);
    const bool stalled = std::exchange(oldestAtLastTick_, oldest) == oldest && oldest;
    const auto calls = stalled ? awaited() : std::vector<const Completions::Open*>{};
    const auto main = std::ranges::find_if(
        calls, [](auto* open) { return open->operation->thread() == ::getpid(); });
    const bool wanted = main != calls.end();
    if ((std::exchange(watching_, wanted) || wanted) && interruption::watch(wanted) && wanted) {
      Workers::instance().run([operation = (*main)->operation] {
        if (interpreter().interruptRaises()) {
          operation->interrupt();
        }
      });
    }
  }

 private:
  const std::map<CallId, Completions::Open>& open_;
  std::optional<CallId> oldestAtLastTick_;
  bool watching_ = false;
};

}  // namespace checked_nccl
