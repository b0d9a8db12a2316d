#pragma once

#include <cstdint>
#include <string>

#include "core/base/types.hpp"

namespace checked_nccl {

Time monotonicNow();
std::int64_t threadId();
void sleepFor(Time duration);

/// Lets another thread have this core.
void yieldCore();

/// One turn of a loop that spins.
void relaxCore();

/// The address of the lock or condition on which a thread of this process is asleep. 0 unless the
/// sleep has no time limit, and only another thread of this process can end it.
std::uintptr_t sleepAddress(std::int64_t thread);

/// Writes a line to stderr in one piece, so that ranks that share a terminal do not interleave.
void printLine(const std::string& text);

}  // namespace checked_nccl
