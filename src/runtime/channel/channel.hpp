#pragma once

#include "runtime/channel/abort_policy.hpp"
#include "runtime/channel/gpu_launcher.hpp"
#include "runtime/channel/indirect_waits.hpp"
#include "runtime/channel/late_connection.hpp"
#include "runtime/channel/observation.hpp"
#include "runtime/channel/sampling.hpp"

namespace checked_nccl {

class Job;

/// The program's end of a lane. It owns the parts, takes the monitor's events to them, and closes
/// the lane. Its public methods are thread-safe.
class Channel final : public LaneListener {
 public:
  /// `monitor` is the job's. `timeout` is the inner backend's, which the settings may have cut.
  Channel(std::shared_ptr<Job> job, Monitor& monitor, Lane& lane, Time timeout);

  const std::shared_ptr<Job>& job() const { return job_; }
  const Ranks& members() const { return members_; }
  Id group() const { return group_; }

  Completions& cpu() { return cpu_; }
  IndirectWaits& indirectWaits() { return indirectWaits_; }
  GpuLauncher& gpu() { return gpu_; }
  LateConnection& connection() { return connection_; }
  Sampling& sampling() { return sampling_; }

  /// Null unless CHECKED_NCCL=observe. It then takes all the calls, and the channel never throws.
  Observation* observation() { return observation_ ? &*observation_ : nullptr; }

  /// Makes a call that `run` carries out on this thread, once the peers have agreed.
  void runBlocking(CallPtr call, FunctionRef<void()> run,
                   std::optional<Time> timeout = std::nullopt);

  void setHooks(BackendHooks hooks, GpuLauncher::BrokenTest isBroken = nullptr);
  void setTimeout(Time timeout);
  void extendTimeout(Time extra);

  /// The inner backend lets calls outlast its timeout, so from now on only the settings give one.
  void dropTimeout();
  Time timeout();

  /// See `Lane::allChoseGpu`.
  bool allChoseGpu();

  /// For a DDP model whose calls go through this channel.
  void setModel(ModelState model);

  bool hasFailed();
  void raiseIfFailed();

  /// Whether the lane has failed, and the program has been given the report.
  bool errorSeen();

  struct Closed {
    bool failed = false;
    bool backendBusy = false;  ///< The inner backend still has work that may never end.
    bool aborting = false;     ///< The job will abort it, once the peers are ready for that.
    ReportPtr unseen;          ///< Some of this rank's work failed, and the program never asked.
  };

  /// Lets the peers know that this rank will make no more calls here. `close` must follow.
  void beginClose(const std::optional<Raised>& raised, Stack at);

  /// Finishes this rank's share of the calls in flight, and leaves the lane. Given an exception
  /// that the program has not handled, it abandons the calls that have not started.
  Closed close(std::optional<Raised> raised, Stack at = {});

 private:
  void handle(const Event& event) override;
  void afterEvents() override { sequencer_.launchSoon(); }
  void tick(Time now) override;
  void describe(Status& status) override;
  bool hasFutureAt(std::uintptr_t address) const override {
    return indirectWaits_.hasFutureAt(address);
  }
  void beforeDelivery(const ReportPtr& report) override;
  void failLaunchesFrom(std::uint64_t launch, const ReportPtr& report) override;

  Monitor& monitor() { return sequencer_.monitor(); }
  void drain(Lock& lock, bool inError);
  void closeObserved(bool inError);
  Closed leave(Lock& lock, bool inError);

  const std::shared_ptr<Job> job_;
  const Ranks members_;
  const Id group_;
  Sequencer sequencer_;
  Completions cpu_{sequencer_};
  IndirectWaits indirectWaits_{sequencer_, cpu_};
  GpuQueue queue_;
  GpuLauncher gpu_{sequencer_, queue_};
  AbortPolicy abortPolicy_{monitor(), queue_};
  LateConnection connection_{sequencer_};
  Sampling sampling_{sequencer_};
  std::optional<Observation> observation_;
  Time backendTimeout_;  ///< Forever once it has been dropped.
  bool timeoutDropped_ = false;
  bool ownCallFailed_ = false;
};

}  // namespace checked_nccl
