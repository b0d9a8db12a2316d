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
    startThreads();
  }
  work_.notify_one();
}

void Workers::runAfter(Time delay, std::function<void()> task) {
  auto later = [task = std::move(task), delay] {
    std::this_thread::sleep_for(delay);
    task();
  };
  if (delay < kForever / 2) {
    run(std::move(later));
  } else {  // A task that is never due is kept all the same, but `awaitIdle` must not wait for it.
    std::thread(std::move(later)).detach();
  }
}

std::string Workers::shortage() {
  const std::scoped_lock lock(mutex_);
  return startThreads();
}

std::string Workers::startThreads() {
  try {
    for (; busy_ + tasks_.size() > threads_; ++threads_) {
      std::thread([this] { serve(); }).detach();
    }
    return {};
  } catch (const std::system_error& error) {
    return error.what();
  }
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

}  // namespace checked_nccl
