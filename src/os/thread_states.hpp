#pragma once

// What the kernel can tell of this process's other threads.

#include <cstdint>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Copies memory that may not be mapped. Returns whether it could.
bool copyFrom(std::uintptr_t address, void* copy, std::size_t size);

/// Empty if they cannot be listed.
std::vector<std::int64_t> threadIds();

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

/// Whether the thread is in a call to a library whose file's name begins with one of these. A
/// signal asks it, which unless `insist` goes only to a thread that runs, or waits for a lock.
bool isInLibrary(std::int64_t thread, std::initializer_list<std::string_view> names, bool insist);

// What a thread of this process is blocked on, from the system call that it is in.

struct Blockage {
  BlockedOn blockedOn = BlockedOn::None;
  int port = 0;  ///< Of the other end, if it waits to read from a TCP connection.
};

Blockage blockageOf(std::int64_t thread);

}  // namespace checked_nccl
