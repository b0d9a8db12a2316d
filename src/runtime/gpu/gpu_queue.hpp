#pragma once

#include <cstdint>
#include <memory>
#include <set>

#include "core/base/containers.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

/// Tells whether a GPU has got past some point, without waiting for it.
class GpuProgress {
 public:
  enum class State : std::uint8_t { Pending, Done, Failed };

  virtual ~GpuProgress() = default;

  /// Calls into the GPU's driver, which can hang, so the monitor never asks.
  virtual State poll() = 0;
};

/// What is known of a launch that returned before its work was done.
struct GpuLaunch {
  std::shared_ptr<GpuProgress> progress;  ///< Null where its end cannot be learnt.
  std::uint64_t stream = 0;  ///< Launches with the same one run in turn. 0 if not known.
  bool batched = false;      ///< It reaches the GPU only at the end of its batch.
};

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

  void remove(const CallId& id) {
    if (const auto found = std::ranges::find(entries_, id, &Entry::call); found != entries_.end()) {
      entries_.erase(found);
    }
  }

  void clear() { entries_.clear(); }

  /// A launch of this many calls has returned. `absent` gets those that are batched or untracked.
  void noteLaunched(std::uint64_t launch, std::size_t calls, const GpuLaunch& launched,
                    Notify absent) {
    for (auto entry = entries_.end(); entry != entries_.begin() && calls > 0;) {
      if ((--entry)->launch != launch) {
        continue;
      }
      --calls;
      if (const CallId id = entry->call; launched.batched) {
        entry->launch = 0;
        absent(id);
      } else if (launched.progress) {
        entry->progress = launched.progress;
        entry->stream = launched.stream;
      } else {
        untracked_ = true;
        entry = entries_.erase(entry);
        absent(id);
      }
    }
  }

  /// Gives the batched calls their launch, and returns them.
  std::vector<CallId> endBatch(std::uint64_t launch) {
    std::vector<CallId> batch;
    for (Entry& entry : entries_) {
      if (entry.launch == 0) {
        entry.launch = launch;
        batch.push_back(entry.call);
      }
    }
    return batch;
  }

  /// From now on, work that has failed is taken to have left the GPU.
  void noteAborting() { aborting_ = true; }

  /// Asks the GPU how far it has got. One thread at a time may. If `backendBroken`, which is asked
  /// without the lock, all work that is not `done` is `broken`.
  void poll(Lock& lock, FunctionRef<bool()> backendBroken, Notify done, Notify broken) {
    INVARIANT(polled_.empty());
    std::ranges::copy_if(entries_, std::back_inserter(polled_),
                         [](auto& e) { return e.progress != nullptr; });
    Seq collectivesDone = 0;
    std::set<CallId> p2psDone;
    std::set<CallId> failed;
    bool allBroken = false;
    const auto isDone = [&](const Entry& entry) {
      const GpuProgress::State state = entry.progress->poll();
      if (state == GpuProgress::State::Failed) {
        failed.insert(entry.call);
      }
      return state == GpuProgress::State::Done;
    };
    lock.unlocked([&] {
      allBroken = backendBroken();
      std::erase_if(polled_, [&](const Entry& entry) {
        if (entry.call.p2p && isDone(entry)) {
          p2psDone.insert(entry.call);
        }
        return entry.call.p2p;
      });
      // A communicator runs its collectives in order, so the end of one is that of all before it.
      for (auto low = polled_.begin(), high = polled_.end(); low != high;) {
        const auto middle = low + (high - low) / 2;
        if (isDone(*middle)) {
          collectivesDone = middle->call.number + 1;
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      allBroken = allBroken || (!failed.empty() && backendBroken());  // It may have broken since.
    });
    polled_.clear();
    const auto left = [&](Entry& entry) {
      const CallId& id = entry.call;
      if (entry.progress && !failed.contains(id) &&
          (id.p2p ? p2psDone.contains(id) : id.number < collectivesDone)) {
        done(id);
        return true;
      }
      // Work that has failed is still on the GPU until it is aborted, and may block the program
      // there.
      if (entry.progress && (allBroken || failed.contains(id))) {
        entry.progress = aborting_ ? entry.progress : nullptr;
        broken(id);
      }
      return aborting_ && failed.contains(id);
    };
    entries_.erase(std::remove_if(entries_.begin(), entries_.end(), left), entries_.end());
  }

 private:
  RingBuffer<Entry> entries_;
  std::vector<Entry> polled_;  ///< The polling thread's own, kept for its memory.
  bool untracked_ = false;
  bool aborting_ = false;
};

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
        (entry.submitted >= marks_.back().submitted + kClosest && marks_.size() < kMostKept)) {
      marks_.push({entry.call, entry.submitted, mark});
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
      ended(marks_.front().call, marks_.front().submitted);
      marks_.pop_front();
    }
  }

 private:
  struct Mark {
    StepCall call;
    Time submitted{};
    std::shared_ptr<GpuProgress> progress;
  };

  RingBuffer<Mark> marks_;
};

}  // namespace checked_nccl
