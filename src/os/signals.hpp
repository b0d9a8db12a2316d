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

/// Nothing wakes a thread that waits on a future, as DDP does. From the first `take` until the last
/// of these has gone, Ctrl-C is noted on its way to the program's handler.
class InterruptWatch {
 public:
  InterruptWatch();
  ~InterruptWatch();
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  /// Whether Ctrl-C has come since the last `take`.
  bool take();

 private:
  std::uint64_t taken_;
};

}  // namespace checked_nccl
