#pragma once

// The two cases in which the runtime touches a signal's handler, each only for a while.

#include <cstdint>

namespace checked_nccl {

/// Launchers answer one rank's death with SIGTERM to the rest, which would end them before they can
/// say why. This holds the signal back, unless the program has a handler of its own.
namespace termination {

void hold();
bool requested();

/// Stops holding, and dies of the signal if one has come.
void release();

}  // namespace termination

/// Nothing wakes a thread that waits on a future, as DDP does. While the main thread is in such a
/// wait, Ctrl-C is noted on its way to the program's handler.
namespace interruption {

/// Starts or stops noting. Returns how often Ctrl-C has been noted so far.
std::uint64_t watch(bool wanted);

}  // namespace interruption

}  // namespace checked_nccl
