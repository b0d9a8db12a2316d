#include "runtime/gpu/gpu_queue.hpp"

#include <set>

namespace checked_nccl {

void GpuQueue::remove(const CallId& id) {
  if (const auto found = std::ranges::find(entries_, id, &Entry::call); found != entries_.end()) {
    entries_.erase(found);
  }
}

void GpuQueue::noteLaunched(std::uint64_t launch, std::size_t calls, const GpuLaunch& launched,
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

std::vector<CallId> GpuQueue::endBatch(std::uint64_t launch) {
  std::vector<CallId> batch;
  for (Entry& entry : entries_) {
    if (entry.launch == 0) {
      entry.launch = launch;
      batch.push_back(entry.call);
    }
  }
  return batch;
}

void GpuQueue::poll(Lock& lock, FunctionRef<bool()> backendBroken, Notify done, Notify broken) {
  INVARIANT(polled_.empty());
  std::ranges::copy_if(entries_, std::back_inserter(polled_),
                       [](auto& e) { return e.progress != nullptr; });
  Seq collectivesDone = 0;
  std::set<CallId> transfersDone;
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
      if (entry.call.transfer && isDone(entry)) {
        transfersDone.insert(entry.call);
      }
      return entry.call.transfer;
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
  });
  polled_.clear();
  const auto left = [&](Entry& entry) {
    const CallId& id = entry.call;
    if (entry.progress && !failed.contains(id) &&
        (id.transfer ? transfersDone.contains(id) : id.number < collectivesDone)) {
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

}  // namespace checked_nccl
