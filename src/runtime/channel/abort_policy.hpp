#pragma once

#include "runtime/gpu/gpu_queue.hpp"

namespace checked_nccl {

/// What the checker may ask of an inner backend. Each is called without the job's lock, and may be
/// empty.
struct BackendHooks {
  std::function<void()> abort;  ///< Stops work that was launched ahead of a fault.
  /// Saves the backend's own account of a failure. With `stacks`, it runs the interpreter.
  std::function<void(const ReportPtr&, bool stacks)> failed;
  Time grace{};  ///< How long after its timeout the backend leaves the process and its work alone.
};

/// Decides what becomes of a failed lane's work on the GPU.
///
/// An abort lets that work, all that is queued behind it and the peers' work go on with incomplete
/// data. So it waits until every program that it can touch has the error, or has been ended.
class AbortPolicy {
 public:
  AbortPolicy(Monitor& monitor, GpuQueue& queue) : monitor_(monitor), queue_(queue) {}

  BackendHooks swapHooks(BackendHooks hooks) { return std::exchange(hooks_, std::move(hooks)); }

  /// `ranAhead` says that calls have been launched on which the ranks have not agreed.
  void noteFailure(const ReportPtr& report, bool ranAhead);

  /// A report has ended a call that is no Operation.
  void noteEnded(const CallId& id) {
    launchedBeforeFailure_ = launchedBeforeFailure_ || queue_.untracked() || queue_.contains(id);
  }

  /// Whether failed work is on the GPU, and the program has yet to be given the error.
  bool unseenFailure(const Lane& lane) { return launchedBeforeFailure_ && !programHasError(lane); }

  /// Fails the groups with unfinished calls that were launched with or after a failed call of this
  /// lane. If this rank is `leaving`, all its calls in a failed lane count as failed.
  void failLaterLaunches(const Lane& lane, bool leaving);

  /// Tells the peers if this rank is ready for their aborts, and asks for its own if that is
  /// needed.
  void advance(const Lane& lane, bool leaving, Time now);

  /// Ends the process if the error does not reach the program in time. `backendTimeout` is the
  /// inner backend's, which the settings may have cut for the lane.
  void enforceDeadline(Lane& lane, Time backendTimeout, Time now);

 private:
  enum class GpuWork : std::uint8_t { None, InOpenBatch, Launched };

  GpuWork work() const;

  /// Whether a call from before the fault is on the GPU, and may yet finish.
  bool runsEarlierCall(const Lane& lane) const;
  bool programHasError(const Lane& lane) {
    return monitor_.reporter().delivered(lane.failure().report);
  }

  Monitor& monitor_;
  GpuQueue& queue_;
  BackendHooks hooks_;
  bool launchedBeforeFailure_ = false;  ///< A call has failed that is on the GPU, or may be.
};

}  // namespace checked_nccl
