#pragma once

#include <functional>
#include <map>
#include <vector>

#include "os/signals.hpp"
#include "runtime/enforce/arming.hpp"
#include "runtime/gpu/gpu_timeline.hpp"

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
    GpuTimeline& timeline;
    Time backendTimeout;  ///< The settings may have cut the lane's own.
    bool onGpu;
    BackendHooks hooks;
    bool failed = false;
    bool ownCallFailed = false;
    bool launchedBeforeFailure = false;  ///< A call has failed that is on the GPU, or may be.
  };

  explicit Enforcer(Monitor& monitor) : monitor_(monitor) { tellLauncher(nullptr); }
  /// Its workers keep `owner` alive.
  void setOwner(const std::shared_ptr<void>& owner) { owner_ = owner; }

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
  void deliver(Lock& lock, const ReportPtr& report, bool toThisThread = false);
  [[noreturn]] void raise(Lock& lock, const ReportPtr& report) override;
  bool delivered(const ReportPtr& report) const {
    return report && deliveredAt_.contains(report->id);
  }

  // What becomes of a failed lane's work on the GPU: aborts.cpp.
  //
  // An abort lets that work, all that is queued behind it and the peers' work go on with incomplete
  // data. So each rank arms its threads, all that it can reach agree, and only then each aborts.

  Guard& add(Lane& lane, GpuTimeline& timeline, Time backendTimeout);
  void noteLaunch(std::uint64_t launch) { arming_.noteLaunch(launch); }
  /// The report for a call that this thread would launch in the lane, if an abort would spoil it.
  ReportPtr spoils(const Lane& lane) const {
    return aborts_.empty() ? lane.doom().report : spoiler(lane);
  }
  /// `ranAhead` says that calls have been launched on which the ranks have not agreed.
  void noteFailure(Guard& guard, bool ranAhead);
  /// The lane is about to close, and what it still has on the GPU is to be aborted.
  void leave(Guard& guard, bool inError);

  struct Closing {
    ReportPtr failure;
    bool inError;
    bool endsBackend;
    bool busy;  ///< The backend has work that may never end.
  };
  /// Forgets the lane, and waits for that abort. A backend that is to end and has failed or is busy
  /// is aborted in any case. Returns the error if some of this rank's work has failed and the
  /// program has never asked.
  std::exception_ptr remove(Lock& lock, Id lane, const Closing& closing);

 private:
  using Dump = std::function<void(bool stacks)>;

  /// This rank's part in the abort of a lane, which may have closed.
  struct Abort {
    Id group = 0;
    Arming::Hazard hazard;  ///< Its report is null until the group fails.
    bool spoilt = false;    ///< The GPU has work of the lane that an abort would release.
    bool held = false;      ///< It has some that may yet finish, or get its report.
    bool givenUp = false;   ///< The program has asked for that.
    bool allowed = false;   ///< The ranks have agreed, or one has been silent for too long.
    Time failedAt{};
    Time torchActs = Time::max();
    std::optional<Time> unsafeSince;  ///< Although it is overdue.
    std::optional<Time> begunAt;
    std::function<void()> run;    ///< The hook, once the guard has gone.
    std::weak_ptr<void> running;  ///< Expires when the backend's abort has returned.
  };

  void notePeerLeft() override;
  void tick(Time now) override;
  void describe(Status& status) override;
  void end(Lock& lock) override;

  /// Notes that the calling thread has this report, and so needs no arming.
  void tell(Lock& lock, const ReportPtr& report);
  ReportPtr tellOfAll(Lock& lock);
  /// What `raise` throws, and what an armed thread does.
  std::exception_ptr prepare(Lock& lock, const ReportPtr& report);
  std::exception_ptr trip(const ReportPtr& report);
  void stayIfEnding(Lock& lock) const;
  void endProcess(const ReportPtr& report, const std::string& when, Time now);
  void explainTermination();
  void tellLauncher(const ReportPtr& report);

  ReportPtr spoiler(const Lane& lane) const;
  void review(Time now);
  Abort& join(const Guard& guard, Time now);
  bool failLaterLaunches(const Guard& guard, bool leaving);
  void review(Guard& guard, Time now);
  void advanceAborts(Time now);
  void advance(Id lane, Abort& abort, Time now);
  void enforceLimit(Abort& abort, bool safe, Time now);
  Time deadlineOf(Id lane, const Abort& abort);
  ReportPtr awaitAborts(Lock& lock);
  void abortAtDeadlines();

  Monitor& monitor_;
  std::weak_ptr<void> owner_;
  std::map<Id, Guard> guards_;
  std::map<Id, Abort> aborts_;
  std::map<std::uint64_t, std::uint64_t> deliveredAt_;  ///< By report: `OwnStatus::activity`.
  Arming arming_;
  SerialQueue dumps_{Task::Gpu};
  std::vector<Dump> lackingStacks_;

  std::optional<Time> waitingSince_;  ///< For aborts, in all the lanes that are being closed.
  std::optional<Time> exitBy_;
  std::optional<Time> terminateAt_;
  bool explained_ = false;
  bool launcherHasError_ = false;
};

}  // namespace checked_nccl
