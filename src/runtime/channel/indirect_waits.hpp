#pragma once

#include <set>

#include "runtime/channel/completions.hpp"

namespace checked_nccl {

/// Finds the threads that wait for a lane's CPU calls without blocking in this library: those that
/// poll, and those that sleep on a future, as DDP's does. The kernel knows what a thread sleeps on.
class IndirectWaits {
 public:
  IndirectWaits(Sequencer& sequencer, const Completions& completions)
      : sequencer_(sequencer), completions_(completions) {}

  /// The program has found that a call has not ended. Only the first time takes the job's lock.
  void notePoll(CpuCall& cpuCall);

  // The rest needs it.

  /// Makes the messages that are waited for pending, and lets Ctrl-C end the main thread's future.
  void tick(Time now);
  void describe(Status& status);
  bool hasFutureAt(std::uintptr_t address) const;

 private:
  struct Found {
    std::int64_t thread;
    CallId call;
    Wait::Manner manner;
  };

  std::vector<Found> withFutures(std::int64_t thread) const;
  void findSleeper(std::int64_t thread, std::vector<Found>& found) const;
  std::vector<Found> sleepers() const;
  std::vector<Found> pollers(Time now) const;
  void markMessages(const std::vector<Found>& found, Time now);
  void watchForInterrupt(const std::vector<Found>& found, Time now);

  Sequencer& sequencer_;
  const Completions& completions_;
  std::set<CallId> polled_;
  std::set<Seq> marked_;
  std::uint64_t calls_ = 0;  ///< How many the program had made at the last tick, in any lane.
  Time lastCall_{};          ///< The tick at which that last changed.
  std::optional<CallId> oldestAtLastTick_;
  std::unique_ptr<InterruptWatch> interrupts_;  ///< While the main thread sleeps on a future here.
  CallId mainSleepsOn_;
  Time mainSeenAsleep_{};
};

}  // namespace checked_nccl
