#pragma once

#include "runtime/channel/gpu_launcher.hpp"

namespace checked_nccl {

/// Follows a lane's calls under CHECKED_NCCL=observe. The program makes them on the inner backend
/// itself, and tells this before and after. Nothing here waits for a peer or throws, and once the
/// lane has failed it is left alone.
class Observation {
 public:
  using Launch = GpuLauncher::Launch;
  using OnGpu = std::pair<Observation*, StepCall>;

  Observation(Sequencer& sequencer, GpuQueue& queue, GpuLauncher& gpu)
      : sequencer_(sequencer), queue_(queue), gpu_(gpu) {}

  // For the program's threads and the backend's. These take the job's lock.

  /// Nothing for a call that is not followed.
  std::optional<CallId> begin(const StepCall& call, std::optional<Time> timeout = std::nullopt);

  /// The call has run. Its values are checked if there is a `summary`.
  void end(const CallId& id, SummaryPtr summary = nullptr);

  /// The inner backend has failed it. `refusal` is that error's text, if nothing was launched.
  void fail(const CallId& id, const std::string& refusal = {});

  /// The program has dropped a call's Work, without which its end cannot be learnt.
  void drop(const CallId& id);

  /// The peers see this thread wait for the call for as long as the result is held.
  std::shared_ptr<void> waitIn(const CallId& id, std::optional<Time> limit = std::nullopt);

  /// They also do while it sleeps on the future that lies here.
  void noteFuture(const CallId& id, std::span<const std::byte> memory);

  /// Runs `work`, which makes the call and throws what the inner backend does.
  void around(const std::optional<CallId>& id, FunctionRef<void()> work);

  /// `launch` starts these calls at once. There is at least one.
  static void launchOnGpu(std::span<const OnGpu> calls, Launch launch,
                          std::optional<Time> timeout = std::nullopt);
  void endBatch(Launch launch);

  /// See `Sampling::request`. A difference is only reported.
  void request(CallPtr call, Sample sample);

  /// The checker cannot follow a call that the inner backend has taken, so it stops on every rank.
  void giveUp(const std::string& why);

  // For the channel, which holds the lock.

  void handle(const Event& event);
  void describe(Status& status);

  /// Waits a moment for the votes on this rank's last calls, whose faults would else go unreported.
  void drain(Lock& lock, bool inError);

 private:
  struct Future {
    std::int64_t thread = 0;
    std::span<const std::byte> memory;
  };

  /// Runs `step` under the lock, unless the lane is no longer followed.
  void ifFollowed(FunctionRef<void(Lane&)> step);
  void conclude(const CallId& id);

  Sequencer& sequencer_;
  GpuQueue& queue_;
  GpuLauncher& gpu_;
  std::map<CallId, SummaryPtr> unmatched_;  ///< Calls that have run, and must be matched to finish.
  std::set<Seq> checkingValues_;
  std::set<Seq> requests_;
  std::map<CallId, Future> futures_;
};

}  // namespace checked_nccl
