#pragma once

// What the kernel can tell of this process's other threads.

#include <cstdint>
#include <string>
#include <typeinfo>
#include <vector>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Copies memory that may not be mapped. Returns whether it could.
bool copyFrom(std::uintptr_t address, void* copy, std::size_t size);

/// Empty if they cannot be listed.
std::vector<std::int64_t> threadIds();

std::string threadNameOf(std::int64_t thread);

/// torch's own threads that are at work, and so may yet run a callback of the program's: those of
/// any Gloo group, checked or not, of its task pools, and of RPC.
std::vector<ThreadState> callbackThreads();

/// Whether the calling thread is of those kinds.
bool isCallbackThread();

/// Adds those to a sample, as threads that may make calls.
void addCallbackThreads(ThreadSample& sample, const std::vector<ThreadState>& working);

/// Whether an address lies in an object of a polymorphic type that is `size` bytes long. Any
/// address is safe to ask about.
bool liesWithin(std::uintptr_t address, const std::type_info& type, std::size_t size);

/// Runs `handler` on the thread, in a signal's handler. Returns whether it has.
bool interruptThread(std::int64_t thread, FunctionRef<void()> handler);

struct NativeFrame {
  std::string library;   ///< Its file's name.
  std::string function;  ///< Empty unless the library exports it.
};

/// The innermost frames. Unless `insist`, only a thread that runs or waits for a lock is
/// interrupted for that, and any other has none.
std::vector<NativeFrame> nativeStackOf(std::int64_t thread, bool insist);

// What a thread of this process is blocked on, from the system call that it is in.

struct Blockage {
  BlockedOn blockedOn = BlockedOn::None;
  int port = 0;  ///< Of the other end, if it waits to read from a TCP connection.
};

Blockage blockageOf(std::int64_t thread);

}  // namespace checked_nccl
