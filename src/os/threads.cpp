#include "os/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <boost/scope/defer.hpp>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <utility>

#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

/// Gives this thread another signal mask, until the result is destroyed.
auto maskSignals(const sigset_t& mask) {
  sigset_t before;
  ::pthread_sigmask(SIG_SETMASK, &mask, &before);
  return boost::scope::defer_guard([before] { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
}

struct Pool {
  std::condition_variable work;
  std::deque<std::function<void()>> tasks;
  std::size_t threads = 0;
  std::size_t busy = 0;
  bool stalled = false;  ///< Tasks were queued at the last tick, and none has begun since.

  std::size_t load() const { return busy + tasks.size(); }
};

struct Pools {
  /// Returns why it cannot.
  std::string addThread(std::size_t kind) {
    try {
      startThread("checked_worker", [this, kind] { serve(kind); }).detach();
      ++all.at(kind).threads;
      return {};
    } catch (const std::system_error& error) {
      return error.what();
    }
  }

  void serve(std::size_t kind) {
    constexpr auto kIdleLife = std::chrono::seconds(10);
    Pool& pool = all.at(kind);
    std::unique_lock lock(mutex);
    while (pool.work.wait_for(lock, kIdleLife, [&] { return !pool.tasks.empty(); }) ||
           (reservations != 0 && pool.threads <= Threads::kShares.at(kind).reserved)) {
      if (pool.tasks.empty()) {
        continue;
      }
      std::function<void()> task = std::move(pool.tasks.front());
      pool.tasks.pop_front();
      pool.stalled = false;
      ++pool.busy;
      const sigset_t mask = programsMask;
      lock.unlock();
      std::string error;
      try {
        // A task may run the program's code, and a child process of that inherits the mask.
        const auto restore = maskSignals(mask);
        std::exchange(task, nullptr)();  // Dropping it can take the GIL, so no lock is held.
      } catch (const std::exception& thrown) {
        error = thrown.what();
      }
      lock.lock();
      exception = error.empty() ? exception : error;
      --pool.busy;
      done.notify_all();
    }
    --pool.threads;
  }

  std::mutex mutex;  ///< Guards the rest.
  std::condition_variable done;
  std::array<Pool, Threads::kShares.size()> all;
  std::size_t reservations = 0;
  sigset_t programsMask{};
  std::string exception;
};

}  // namespace

std::thread startThread(const char* name, std::function<void()> body) {
  sigset_t all;
  ::sigfillset(&all);
  const auto restore = maskSignals(all);
  std::thread thread(std::move(body));
  ::pthread_setname_np(thread.native_handle(), name);
  return thread;
}

std::shared_ptr<void> Threads::reserve() {
  auto& pools = perProcess<Pools>();
  const std::scoped_lock lock(pools.mutex);
  ::pthread_sigmask(SIG_SETMASK, nullptr, &pools.programsMask);
  for (std::size_t kind = 0; kind < kShares.size(); ++kind) {
    while (pools.all.at(kind).threads < kShares.at(kind).reserved) {
      if (const std::string why = pools.addThread(kind); !why.empty()) {
        throw std::runtime_error("checked_nccl: the checker's threads cannot be started: " + why);
      }
    }
  }
  ++pools.reservations;
  return {&pools, [](Pools* own) {
            const std::scoped_lock again(own->mutex);
            --own->reservations;
          }};
}

void Threads::run(Task kind, std::function<void()> task) {
  const auto index = static_cast<std::size_t>(kind);
  auto& pools = perProcess<Pools>();
  Pool& pool = pools.all.at(index);
  std::unique_lock lock(pools.mutex);
  if (pool.load() >= pool.threads && pool.threads < kShares.at(index).eager &&
      !pools.addThread(index).empty() && pool.threads == 0) {
    lock.unlock();
    return task();
  }
  pool.tasks.push_back(std::move(task));
  lock.unlock();
  pool.work.notify_one();
}

Threads::Trouble Threads::tick() {
  auto& pools = perProcess<Pools>();
  const std::scoped_lock lock(pools.mutex);
  Trouble trouble{.exception = std::exchange(pools.exception, {})};
  for (std::size_t kind = 0; kind < kShares.size(); ++kind) {
    Pool& pool = pools.all.at(kind);
    if (std::exchange(pool.stalled, pool.load() > pool.threads) && pool.stalled) {
      trouble.shortage = std::max(trouble.shortage, pools.addThread(kind));
    }
  }
  return trouble;
}

void Threads::awaitIdle(Time limit) {
  auto& pools = perProcess<Pools>();
  std::unique_lock lock(pools.mutex);
  pools.done.wait_for(lock, limit, [&] {
    return std::ranges::all_of(pools.all, [](Pool& pool) { return pool.load() == 0; });
  });
}

}  // namespace checked_nccl
