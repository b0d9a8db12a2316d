#pragma once

#include <functional>
#include <map>
#include <vector>

#include "os/signals.hpp"
#include "runtime/gpu/gpu_queue.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

/// What the checker may ask of an inner backend. Each is called without the job's lock, and may be
/// empty.
struct BackendHooks {
  std::function<void()> abort;  ///< Stops work that was launched ahead of a fault.
  /// Saves the backend's own account of a failure. With `stacks`, it runs the interpreter.
  std::function<void(const ReportPtr&, bool stacks)> failed;
  Time grace{};  ///< How long after its timeout the backend leaves the process and its work alone.
};

/// The only code that raises a report, aborts a backend, ends the process, holds a signal back or
/// changes torch's settings. A job that has none cannot intervene.
///
/// Unless a method says otherwise, its caller holds the job's lock.
class Enforcer final : public JobListener {
 public:
  /// What it knows of one lane.
  struct Guard {
    Lane& lane;
    GpuQueue& queue;
    Time backendTimeout;  ///< The settings may have cut the lane's own.
    bool onGpu;
    BackendHooks hooks;
    bool failed = false;
    bool ownCallFailed = false;
    bool launchedBeforeFailure = false;  ///< A call has failed that is on the GPU, or may be.
  };

  explicit Enforcer(Monitor& monitor) : monitor_(monitor) {}

  // These need no lock.

  static std::exception_ptr errorOf(const ReportPtr& report);
  /// Turns the process's status 0 into 70.
  static void failExitStatus();
  /// Runs a task that may never end, and that the end of the process must not wait for.
  static void runUntilExit(std::function<void()> task);
  /// Notes Ctrl-C on its way to the program's handler, for as long as the result lives.
  static std::unique_ptr<InterruptWatch> watchInterrupts();

  // Giving reports to the program: enforcer.cpp.

  /// Notes that the program gets this report, and waits until its files are written.
  void deliver(Lock& lock, const ReportPtr& report);
  [[noreturn]] void raise(Lock& lock, const ReportPtr& report) override;
  bool delivered(const ReportPtr& report) const {
    return report && deliveredAt_.contains(report->id);
  }

  // What becomes of a failed lane's work on the GPU: aborts.cpp.
  //
  // An abort lets that work, all that is queued behind it and the peers' work go on with incomplete
  // data. So it waits until every program that it can touch has the error, or has been ended.

  Guard& add(Lane& lane, GpuQueue& queue, Time backendTimeout);
  /// `ranAhead` says that calls have been launched on which the ranks have not agreed.
  void noteFailure(Guard& guard, bool ranAhead);
  /// Tells the peers if this rank is ready for their aborts, and asks for its own if that is
  /// needed.
  void advance(Guard& guard, bool leaving, Time now);
  /// Forgets the lane, and aborts its backend at once if asked to. Returns the error if some
  /// of this rank's work has failed and the program has never asked.
  std::exception_ptr remove(Lock& lock, Id lane, const ReportPtr& failure, bool abort);

 private:
  enum class GpuWork : std::uint8_t { None, InOpenBatch, Launched };
  using Dump = std::function<void(bool stacks)>;

  void notePeerLeft() override;
  void tick(Time now) override;
  void describe(Status& status) override;
  bool hasAborts() const override { return !aborts_.empty(); }
  void end(Lock& lock) override;

  void endProcess(const ReportPtr& report, const std::string& when, Time now);
  void explainTermination();

  static GpuWork workOf(const Guard& guard);
  /// Whether failed work is on the GPU, and the program has yet to be given the error.
  bool isUnseen(const Guard& guard) const;
  void failLaterLaunches(const Guard& guard, bool leaving);
  void enforceDeadline(Guard& guard, Time now);
  void startAborts(Time delay);
  void dumpOnWorker(const Dump& dump, bool stacks);

  Monitor& monitor_;
  std::map<Id, Guard> guards_;
  std::map<std::uint64_t, std::uint64_t> deliveredAt_;  ///< By report: `OwnStatus::activity`.

  std::vector<std::function<void()>> aborts_;  ///< Waiting for the peers.
  ReportPtr abortCause_;  ///< The first error whose work blocks the GPU until then.
  SerialQueue dumps_{Task::Gpu};
  std::vector<Dump> lackingStacks_;

  std::optional<Time> exitBy_;
  std::optional<Time> terminateAt_;
  bool explained_ = false;
};

}  // namespace checked_nccl
