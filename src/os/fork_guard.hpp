#pragma once

// A forked child, such as a DataLoader worker, inherits our sockets. If it kept them, its parent
// would seem alive after dying, so they are shut in the child as part of the fork.

#include <atomic>

namespace checked_nccl {

/// Marks a descriptor to be shut in forked children and across exec.
void guardDescriptor(int descriptor);

/// Call before closing a guarded descriptor.
void releaseDescriptor(int descriptor);

/// Counts the forks that led to this process. An object made under another count belongs to an
/// ancestor: its threads do not exist here, and its locks may be held for ever.
unsigned forkGeneration();

/// One `T` for this process, made on first use and never destroyed. A forked child gets a new one.
template <typename T>
T& perProcess() {
  struct Slot {
    unsigned generation = forkGeneration();
    T value;
  };
  static std::atomic<Slot*> current = nullptr;
  Slot* slot = current.load();
  if (slot == nullptr || slot->generation != forkGeneration()) {
    auto* fresh = new Slot;
    if (current.compare_exchange_strong(slot, fresh)) {
      return fresh->value;
    }
    delete fresh;
  }
  return slot->value;
}

}  // namespace checked_nccl
