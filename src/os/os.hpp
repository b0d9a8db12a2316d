#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "core/base/types.hpp"

namespace checked_nccl {

Time monotonicNow();
Time sinceEpoch();
std::int64_t threadId();
void sleepFor(Time duration);

/// Lets another thread have this core.
void yieldCore();

/// One turn of a loop that spins.
void relaxCore();

struct SystemCall {
  long number = -1;  ///< -1 if the thread is in none, or that cannot be read.
  std::array<std::uintptr_t, 4> arguments{};
};

/// The one in which a thread of this process is blocked.
SystemCall systemCallOf(std::int64_t thread);

/// The address of the lock or condition on which a thread of this process is asleep. 0 unless the
/// sleep has no time limit, and only another thread of this process can end it.
std::uintptr_t sleepAddress(std::int64_t thread);

/// Writes a line to stderr in one piece, so that ranks that share a terminal do not interleave.
void printLine(const std::string& text);

}  // namespace checked_nccl
