#pragma once

// The cases in which the runtime puts a handler of its own in front of the program's. That one is
// still called, and is put back when the last of these has ended.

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

/// Gives another thread time to write something before a signal takes effect. The thread that the
/// signal interrupts waits for that, for about a second at most.
class SignalDelay {
 public:
  explicit SignalDelay(int signal);
  ~SignalDelay();
  SignalDelay(const SignalDelay&) = delete;
  SignalDelay& operator=(const SignalDelay&) = delete;

  /// Whether the signal has come since the last `take`. To be called at every tick, since it also
  /// steps in front of a handler that the program has set meanwhile.
  bool take();

  /// Lets a signal that was taken have its effect, which may be the end of the process.
  void end();

  int signal() const { return signal_; }
  bool running() const { return running_; }

 private:
  const int signal_;
  std::uint64_t taken_;
  bool running_ = false;
};

}  // namespace checked_nccl
