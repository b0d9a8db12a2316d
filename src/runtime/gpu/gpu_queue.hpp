#pragma once

#include "core/base/ring_buffer.hpp"
#include "runtime/gpu/gpu_progress.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

/// Knows which of a lane's calls are on the GPU, and in which order. Guarded by the job's lock.
class GpuQueue {
 public:
  struct Entry {
    CallId call;
    std::uint64_t launch = 0;  ///< Grows with each launch of the job. 0 while it waits in a batch.
    std::uint64_t stream = 0;
    std::shared_ptr<GpuProgress> progress;  ///< Null during the launch, and after an error.
  };
  using Notify = FunctionRef<void(const CallId&)>;

  const RingBuffer<Entry>& entries() const { return entries_; }
  bool contains(const CallId& id) const {
    return std::ranges::count(entries_, id, &Entry::call) != 0;
  }

  /// Whether something has been launched whose end cannot be learnt.
  bool untracked() const { return untracked_; }

  /// Goes before the launch, which may block.
  void add(const CallId& id, std::uint64_t launch) { entries_.push({id, launch}); }
  void remove(const CallId& id);
  void clear() { entries_.clear(); }

  /// A launch of this many calls has returned. `absent` gets those that are batched or untracked.
  void noteLaunched(std::uint64_t launch, std::size_t calls, const GpuLaunch& launched,
                    Notify absent);

  /// Gives the batched calls their launch, and returns them.
  std::vector<CallId> endBatch(std::uint64_t launch);

  /// From now on, work that has failed is taken to have left the GPU.
  void noteAborting() { aborting_ = true; }

  /// Asks the GPU how far it has got. One thread at a time may. If `backendBroken`, which is asked
  /// without the lock, all work that is not `done` is `broken`.
  void poll(Lock& lock, FunctionRef<bool()> backendBroken, Notify done, Notify broken);

 private:
  RingBuffer<Entry> entries_;
  std::vector<Entry> polled_;  ///< The polling thread's own, kept for its memory.
  bool untracked_ = false;
  bool aborting_ = false;
};

}  // namespace checked_nccl
