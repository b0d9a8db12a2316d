#pragma once

#include <ucontext.h>

#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "os/mutex.hpp"

namespace checked_nccl::test {

/// Runs the threads of many ranks as fibers of one real thread, in simulated time. The seed fixes
/// every delay, and so the order of all that happens.
class Scheduler {
 public:
  using Action = std::function<void()>;

  /// Stands for hardware, which goes on when a process stops.
  static constexpr Rank kNoRank = -1;

  static constexpr Time kStart = std::chrono::seconds(1);

  /// The one that exists.
  static Scheduler& current() { return *instance; }

  /// With a `hop`, every delay is exactly that, and threads are never preempted.
  Scheduler(std::size_t ranks, std::uint64_t seed, Time longestDelay, Time hop);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler() { instance = nullptr; }

  Time now() const { return now_; }
  std::uint64_t random() { return generator_(); }
  Time upTo(Time most) { return Time(random() % static_cast<std::uint64_t>(most.count() + 1)); }

  /// Of a message, or of a thread that has been woken.
  Time delay();
  Time wakeUpDelay() { return hop_ != Time{} ? Time{} : delay(); }

  /// Runs an action that never blocks, as the rank's monitor thread does.
  void submit(Rank rank, Time when, Action action);

  /// Starts a thread, and returns its id.
  std::int64_t spawn(Rank rank, Time when, Action body);

  /// Does the next thing that is due. Returns false if there is none.
  bool step();

  /// Nothing of a stopped rank runs, until `resumeAll`.
  void stop(Rank rank) { ranks_[static_cast<std::size_t>(rank)].stopped = true; }
  bool stopped(Rank rank) const { return ranks_[static_cast<std::size_t>(rank)].stopped; }
  void resumeAll();
  void pause(Rank rank, Time duration);
  std::size_t threads() const { return threads_; }

  // For the running thread.

  Rank rank() const { return rank_; }
  std::int64_t threadId() const;
  ThisThread& thisThread();

  /// Until `limit` has passed, or its rank is told of `condition`.
  void sleep(Time limit, const void* condition = nullptr);
  void maybePreempt();

  void notify(Rank rank, const void* condition);

 private:
  struct Fiber;
  struct Due {
    Time when;
    std::uint64_t order;
    Rank rank;
    Fiber* fiber;  ///< Woken if it has not been since this was queued.
    Action action;

    bool operator<(const Due& other) const {
      return std::tie(other.when, other.order) < std::tie(when, order);
    }
  };
  struct Process {
    bool stopped = false;
    std::vector<std::pair<const void*, Fiber*>> sleepers;
  };

  static void enter();
  static std::vector<Fiber*>& idleFibers();
  static void p2p(Fiber& from, Fiber& to);
  static Fiber& home();
  void queue(Due due);
  void wake(Fiber& fiber, Rank rank, Time when);

  static inline Scheduler* instance = nullptr;
  std::mt19937_64 generator_;
  const Time longestDelay_;
  const Time hop_;
  Time now_ = kStart;
  std::uint64_t order_ = 0;
  std::vector<Due> heap_;
  std::vector<Due> parked_;
  std::vector<Process> ranks_;
  std::size_t threads_ = 0;
  Rank rank_ = kNoRank;
  Fiber* running_;
};

}  // namespace checked_nccl::test
