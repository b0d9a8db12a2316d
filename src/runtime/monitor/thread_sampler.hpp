#pragma once

#include <unordered_set>
#include <utility>

#include "os/threads.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

/// Keeps a recent sample of the process's threads. Taking one needs the GIL, so a worker does.
class ThreadSampler {
 public:
  void noteCaller(std::int64_t thread) {
    if (std::exchange(lastCaller_, thread) != thread) {
      callers_.insert(thread);
    }
  }

  /// Nothing while a new sample is being taken. One from before the latest `activity` is not used,
  /// since it could lack a thread that was started just then.
  std::optional<ThreadSample> recent(std::uint64_t activity, bool withGpu) {
    constexpr Time kLife =
        std::chrono::seconds(2);  // It must last from one round of a large job to the next.
    const std::scoped_lock lock(latest_->mutex);
    const Time age = latest_->activity == activity ? monotonicNow() - latest_->at : kForever;
    if (age > kLife / 8 && !std::exchange(latest_->renewing, true)) {
      Threads::run(Task::Python, [latest = latest_, activity, withGpu, callers = callers_] {
        std::optional<ThreadSample> sample = interpreter().sampleThreads();
        if (sample) {
          for (ThreadState& thread : sample->threads) {
            thread.madeCalls = callers.contains(thread.id);
          }
          withGpu ? interpreter().findGpuWaits(*sample) : void();
        }
        const std::scoped_lock own(latest->mutex);
        latest->sample = std::move(sample);
        latest->activity = activity;
        latest->at = monotonicNow();
        latest->renewing = false;
      });
    }
    return age < kLife ? latest_->sample : std::nullopt;
  }

 private:
  struct Latest {
    std::mutex mutex;
    std::optional<ThreadSample> sample;
    std::uint64_t activity = 0;
    Time at{};
    bool renewing = false;
  };

  std::unordered_set<std::int64_t> callers_;
  std::int64_t lastCaller_ = 0;
  const std::shared_ptr<Latest> latest_ = std::make_shared<Latest>();
};

}  // namespace checked_nccl
