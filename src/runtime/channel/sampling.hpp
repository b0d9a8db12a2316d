#pragma once

#include <atomic>
#include <boost/scope/defer.hpp>
#include <deque>
#include <map>

#include "core/base/hash.hpp"
#include "core/base/timing.hpp"
#include "runtime/channel/sequencer.hpp"
#include "runtime/gpu/gpu_progress.hpp"

namespace checked_nccl {

/// A sample whose sums a GPU may still be working on. It is never used or destroyed under the job's
/// lock.
class PendingSample : public GpuProgress {
 public:
  /// Once `poll` says that it is done.
  virtual SamplePtr finish() = 0;
};
using PendingSamplePtr = std::unique_ptr<PendingSample>;

/// Takes a lane's samples from the program's threads to the node, in order, as their GPUs finish
/// them. Only those threads ask a GPU, at their next step or as they leave.
class Sampling {
 public:
  explicit Sampling(Sequencer& sequencer) : sequencer_(sequencer) {}

  // For the program's threads. These take the job's lock.

  /// The number of the lane's next collective.
  Seq calls() {
    return sequencer_.monitor().run(
        [&](Lock&) { return sequencer_.healthy() ? sequencer_.lane()->collectives().next() : 0; });
  }

  /// Counts the models that have had this description, this one included.
  std::uint64_t countModel(const std::string& description) {
    return sequencer_.monitor().run([&](Lock&) { return ++models_[hashOf(description)]; });
  }

  /// See `ReplicaChecker::wanted`.
  bool wanted(Id model) {
    return sequencer_.monitor().run(
        [&](Lock&) { return sequencer_.healthy() && sequencer_.lane()->replicas().wanted(model); });
  }

  /// A null sample ends the model's sampling.
  void submit(Id model, PendingSamplePtr sample) {
    sequencer_.monitor().run([&](Lock& lock) {
      if (sequencer_.healthy()) {
        pending_.emplace_back(model, std::move(sample));
        collect(lock);
      }
    });
  }

  /// Passes on the samples that are ready. It takes no lock if there are none.
  void collect() {
    if (anyPending_) {
      sequencer_.monitor().run([&](Lock& lock) { collect(lock); });
    }
  }

  /// Waits a while for the model's samples to be compared, and throws if the lane has failed.
  void await(Id model) {
    sequencer_.monitor().run([&](Lock& lock) {
      awaitSettled(lock, model);
      if (sequencer_.failure()) {
        sequencer_.raiseIfOver(lock);
      }
    });
  }

  /// Makes a call that compares a sample of every member, and throws if they differ.
  void request(CallPtr call, Sample sample) {
    Monitor& monitor = sequencer_.monitor();
    monitor.run([&](Lock& lock) {
      const std::optional<CallId> id = sequencer_.submit(lock, std::move(call), std::nullopt);
      if (!id) {
        return;
      }
      sequencer_.hold(lock, *id, Hold::UntilAgreed);
      std::optional<ReportPtr>& answer = awaited_[id->number];
      const boost::scope::defer_guard forget([&] { awaited_.erase(id->number); });
      sample.head.sampleStep = {id->number};
      {
        const Sequencer::LaunchLock launchLock(sequencer_, *id);
        monitor.node().submitSample(*sequencer_.lane(), kRequests,
                                    std::make_shared<const Sample>(std::move(sample)),
                                    monotonicNow());
      }
      sequencer_.await(lock, *id, kForever, false, [&] { return answer || !sequencer_.healthy(); });
      answer ? sequencer_.raise(lock, *answer) : sequencer_.raiseIfOver(lock);
    });
  }

  // For the channel, which holds the lock.

  void handle(const Event& event) {
    if (event.type == Event::Type::Compared) {
      sequencer_.finish(event.call);
      if (awaited_.contains(event.call.number)) {
        awaited_[event.call.number] = event.report;
      }
    }
  }

  /// Gives the other ranks a moment to compare and to ask about this one's last samples.
  void beforeLeaving(Lock& lock, bool inError) {
    if (!inError) {
      awaitSettled(lock, std::nullopt);
    }
    if (Lane* lane = sequencer_.lane()) {
      lane->replicas().endAll(monotonicNow());
      if (!inError && !lane->failed()) {  // Else the others are to wait for the report.
        lane->replicas().close();
      }
    }
    if (!collecting_ && !pending_.empty()) {
      std::optional unused(std::exchange(pending_, {}));
      lock.unlocked([&] { unused.reset(); });
    }
  }

 private:
  void collect(Lock& lock) {
    if (std::exchange(collecting_, true)) {
      return;
    }
    while (!pending_.empty()) {
      const Id model = pending_.front().first;
      PendingSamplePtr pending = std::move(pending_.front().second);
      const bool wanted = sequencer_.healthy();
      const bool given = pending != nullptr;
      SamplePtr sample;  // It stays null after an error, and then ends the model's sampling.
      std::ignore = lock.without([&] {
        PendingSamplePtr own = std::move(pending);
        const auto state = own && wanted ? own->poll() : GpuProgress::State::Failed;
        sample = state == GpuProgress::State::Done ? own->finish() : nullptr;
        pending = state == GpuProgress::State::Pending ? std::move(own) : nullptr;
      });
      if (pending) {
        pending_.front().second = std::move(pending);
        break;
      }
      pending_.pop_front();
      if (sequencer_.healthy() && given && !sample) {
        sequencer_.lane()->noteGap(Gap::off(Check::Replicas, "sample_lost"_finding,
                                            "a sample did not come back from its device"));
      }
      if (sequencer_.healthy()) {
        sequencer_.monitor().node().submitSample(*sequencer_.lane(), model, std::move(sample),
                                                 monotonicNow());
      }
    }
    anyPending_ = !pending_.empty();
    collecting_ = false;
  }

  /// A rank that has left out this step has no sample of it, and says so only with its next.
  void awaitSettled(Lock& lock, std::optional<Id> model) {
    constexpr Time kGpuPoll = std::chrono::milliseconds(1);
    const Time start = monotonicNow();
    while (collect(lock), sequencer_.monitor().dispatch(), sequencer_.healthy()) {
      ReplicaChecker& replicas = sequencer_.lane()->replicas();
      if (!model && pending_.empty()) {
        replicas.endAll(monotonicNow());
      }
      const Time limit = kSampleWait + (replicas.differing() ? 3 * kInquirySilence : Time{});
      if ((pending_.empty() && !replicas.unsettled(model)) || monotonicNow() >= start + limit) {
        return;
      }
      sequencer_.sleep(lock, pending_.empty() ? kTick : kGpuPoll);
    }
  }

  Sequencer& sequencer_;
  std::deque<std::pair<Id, PendingSamplePtr>> pending_;
  std::map<std::uint64_t, std::uint64_t> models_;
  std::map<Seq, std::optional<ReportPtr>> awaited_;  ///< The answers to requests.
  std::atomic<bool> anyPending_ = false;
  bool collecting_ = false;
};

}  // namespace checked_nccl
