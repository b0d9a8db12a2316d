#pragma once

#include "core/base/ring_buffer.hpp"
#include "runtime/gpu/gpu_progress.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

/// Times the waits of collectives that were launched ahead of their peers, by marks on the GPU's
/// streams. NCCL's own word of an end can be a second late. Guarded by the job's lock.
class GpuWaits {
 public:
  bool empty() const { return marks_.empty(); }

  /// The call has ended once the GPU has passed `mark`.
  void add(const Collectives::Entry& entry, const std::shared_ptr<GpuProgress>& mark) {
    constexpr Time kClosest = std::chrono::milliseconds(5);  // One mark serves a burst of calls.
    constexpr std::size_t kMostKept = 1024;
    if (marks_.empty() ||
        (entry.posted >= marks_.back().posted + kClosest && marks_.size() < kMostKept)) {
      marks_.push({entry.call, entry.posted, mark});
    } else {
      marks_.back().progress = mark;
    }
  }

  /// Gives `ended` each call that has, with the time at which it was made. One thread at a time
  /// may.
  void poll(Lock& lock, FunctionRef<void(const StepCall&, Time)> ended) {
    while (!marks_.empty()) {
      const std::shared_ptr<GpuProgress> first = marks_.front().progress;
      auto state = GpuProgress::State::Pending;
      lock.unlocked([&] { state = first->poll(); });
      if (state == GpuProgress::State::Pending) {
        return;
      }
      ended(marks_.front().call, marks_.front().posted);
      marks_.pop_front();
    }
  }

 private:
  struct Mark {
    StepCall call;
    Time posted{};
    std::shared_ptr<GpuProgress> progress;
  };

  RingBuffer<Mark> marks_;
};

}  // namespace checked_nccl
