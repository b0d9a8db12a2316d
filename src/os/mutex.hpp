#pragma once

#include <condition_variable>
#include <mutex>

#include "core/base/check.hpp"

namespace checked_nccl {

/// What the checker knows about the calling thread.
struct ThisThread {
  const void* heldMutex = nullptr;
  bool isMonitor = false;
  bool insideLaunch = false;    ///< Of a call that is followed as a CpuCall.
  bool insideCallback = false;  ///< The program's, on a CpuCall's future.
};
ThisThread& thisThread();

/// Goes before taking the GIL. A thread that has the GIL may be waiting for the job's lock, and the
/// monitor must answer peers whatever the program does.
inline void assertMayBlock() {
  INVARIANT(thisThread().heldMutex == nullptr && !thisThread().isMonitor);
}

/// A job's lock, which knows its holder. A thread holds at most one.
class Mutex {
 public:
  void lock();
  void unlock();
  bool held() const { return thisThread().heldMutex == this; }

  /// Drops the lock until `changed` is notified or `limit` has passed, or perhaps sooner.
  void wait(std::condition_variable& changed, Time limit);
  void notify(std::condition_variable& changed);

 private:
  std::mutex mutex_;
};

}  // namespace checked_nccl
