#include "os/workers.hpp"

#include <pthread.h>

#include <thread>
#include <utility>

#include "os/fork_guard.hpp"

namespace checked_nccl {

Workers& Workers::instance() { return perProcess<Workers>(); }

void Workers::run(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (busy_ + tasks_.size() > threads_) {
      std::thread([this] { serve(); }).detach();
      ++threads_;
    }
  }
  work_.notify_one();
}

void Workers::serve() {
  constexpr auto kIdleLife = std::chrono::seconds(10);
  ::pthread_setname_np(::pthread_self(), "checked_worker");
  std::unique_lock lock(mutex_);
  while (work_.wait_for(lock, kIdleLife, [&] { return !tasks_.empty(); })) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    ++busy_;
    lock.unlock();
    task();
    task = nullptr;  // Dropping a tensor can take the GIL, which is never done under a lock.
    lock.lock();
    --busy_;
    done_.notify_all();
  }
  --threads_;
}

void Workers::awaitIdle(Time limit) {
  std::unique_lock lock(mutex_);
  done_.wait_for(lock, limit, [&] { return busy_ == 0 && tasks_.empty(); });
}

void Strand::run(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  if (!std::exchange(draining_, true)) {
    Workers::instance().run([self = shared_from_this()] { self->drain(); });
  }
}

void Strand::drain() {
  std::unique_lock lock(mutex_);
  while (!tasks_.empty()) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
  }
  draining_ = false;
}

}  // namespace checked_nccl
