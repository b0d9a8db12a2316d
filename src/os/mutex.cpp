#include "os/mutex.hpp"

namespace checked_nccl {

[[gnu::hot]] ThisThread& thisThread() {
  thread_local ThisThread state;
  return state;
}

[[gnu::hot]] void Mutex::lock() {
  const void*& held = thisThread().heldMutex;
  INVARIANT(held == nullptr);
  mutex_.lock();
  held = this;
}

[[gnu::hot]] void Mutex::unlock() {
  thisThread().heldMutex = nullptr;
  mutex_.unlock();
}

void Mutex::wait(std::condition_variable& changed, Time limit) {
  INVARIANT(held() && !thisThread().isMonitor);
  std::unique_lock lock(mutex_, std::adopt_lock);
  changed.wait_for(lock, limit);
  lock.release();
}

void Mutex::notify(std::condition_variable& changed) { changed.notify_all(); }

}  // namespace checked_nccl
