#pragma once

#include <atomic>
#include <deque>
#include <map>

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
  Seq calls();

  /// Counts the models that have had this description, this one included.
  std::uint64_t countModel(const std::string& description);

  /// See `ReplicaChecker::wanted`.
  bool wanted(Id series);

  /// A null sample ends the series.
  void submit(Id series, PendingSamplePtr sample);

  /// Passes on the samples that are ready. It takes no lock if there are none.
  void collect();

  /// Waits a while for the series' samples to be compared, and throws if the lane has failed.
  void await(Id series);

  /// Makes a call that compares a sample of every member, and throws if they differ.
  void request(CallPtr call, Sample sample);

  // For the channel, which holds the lock.

  void handle(const Event& event);

  /// Gives the other ranks a moment to compare and to ask about this one's last samples.
  void beforeLeaving(Lock& lock, bool inError);

 private:
  void collect(Lock& lock);
  void awaitSettled(Lock& lock, std::optional<Id> series);

  Sequencer& sequencer_;
  std::deque<std::pair<Id, PendingSamplePtr>> pending_;
  std::map<std::uint64_t, std::uint64_t> models_;
  std::map<Seq, std::optional<ReportPtr>> awaited_;  ///< The answers to requests.
  std::atomic<bool> anyPending_ = false;
  bool collecting_ = false;
};

}  // namespace checked_nccl
