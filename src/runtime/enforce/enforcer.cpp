#include "runtime/enforce/enforcer.hpp"

#include "os/exit_handler.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

std::exception_ptr Enforcer::errorOf(const ReportPtr& report) {
  return interpreter().error(report);
}

void Enforcer::failExitStatus() { process_exit::fail(); }

void Enforcer::runUntilExit(std::function<void()> task) {
  Threads::run(Task::Gpu, [task = std::move(task), busy = process_exit::skipTeardown()]() mutable {
    task();
    task = nullptr;  // It may be the last to hold a backend, whose end is part of its work.
  });
}

std::unique_ptr<InterruptWatch> Enforcer::watchInterrupts() {
  return std::make_unique<InterruptWatch>();
}

/// A peer's end may unblock the program too late, when this process has announced its own.
void Enforcer::stayIfEnding(Lock& lock) const {
  if (exitBy_) {
    lock.unlocked([] { sleepFor(4 * kFinalStatusLimit); });
  }
}

void Enforcer::deliver(Lock& lock, const ReportPtr& report, bool toThisThread) {
  stayIfEnding(lock);
  OwnStatus& own = monitor_.node().own();
  own.noteDelivered(report);
  review(monotonicNow());
  deliveredAt_.try_emplace(report->id, own.activity());
  monitor_.reporter().save(report);
  tellLauncher(report);
  if (toThisThread) {
    tell(lock, report);
  }
  lock.unlocked([&] { monitor_.reporter().await(); });
}

void Enforcer::tellLauncher(const ReportPtr& report) {
  launcherHasError_ = report != nullptr;
  monitor_.reporter().tellLauncher(monitor_.settings().errorFile, report);
}

void Enforcer::tell(Lock& lock, const ReportPtr& report) {
  std::vector<std::int64_t> threads;
  const auto disarm = [&](std::int64_t thread) {
    if (const std::shared_ptr<Tripwire> wire = arming_.tell(thread, *report)) {
      lock.unlocked([&] { interpreter().update(wire); });
    }
  };
  disarm(threadId());  // First, since the interpreter may run the program's code.
  lock.unlocked([&] { threads = interpreter().catchers(); });
  std::ranges::for_each(threads, disarm);
}

/// One exception, or the program's own abort, stands for all the failed work on the GPU. Returns
/// the first report that is news to the program.
ReportPtr Enforcer::tellOfAll(Lock& lock) {
  std::vector<ReportPtr> reports;
  for (const auto& [lane, abort] : aborts_) {
    if (const ReportPtr& report = abort.hazard.report;
        abort.spoilt && report && !arming_.isTold(threadId(), *report)) {
      reports.push_back(report);
    }
  }
  ReportPtr news;
  for (const ReportPtr& report : reports) {
    if (!delivered(report)) {
      news = news ? news : report;
      monitor_.reporter().print(report);
      deliver(lock, report);
    }
    tell(lock, report);
  }
  return news;
}

std::exception_ptr Enforcer::prepare(Lock& lock, const ReportPtr& report) {
  const bool wasArmed = arming_.isArmed(threadId());
  deliver(lock, report, true);
  if (wasArmed) {
    tellOfAll(lock);
  }
  std::vector<Dump> dumps = std::exchange(lackingStacks_, {});
  // After an abort, torch would give the stuck calls as completed.
  const bool intact =
      std::ranges::none_of(aborts_, [](auto& own) { return own.second.begunAt.has_value(); });
  lock.unlocked([&] {
    dumps.empty() ? void() : dumps_.await();
    for (const Dump& dump : std::exchange(dumps, {})) {
      intact ? dump(true) : void();
    }
  });
  return errorOf(report);
}

void Enforcer::raise(Lock& lock, const ReportPtr& report) {
  std::rethrow_exception(prepare(lock, report));
}

std::exception_ptr Enforcer::trip(const ReportPtr& report) {
  Lock lock(monitor_);
  RARE_BRANCH("an armed thread raises");
  return prepare(lock, report);
}

/// Launchers answer one rank's end with SIGTERM, before the others can say what they know.
void Enforcer::notePeerLeft() { termination::hold(); }

void Enforcer::endProcess(const ReportPtr& report, const std::string& when, Time now) {
  if (exitBy_) {
    return;
  }
  RARE_BRANCH("a process that is blocked behind its GPU is ended");
  Node& node = monitor_.node();
  monitor_.reporter().announce(
      notice("ending_process"_finding,
             cat("rank ", monitor_.rank(),
                 " cannot be given this error, and is probably blocked behind the operation. "
                 "Ending it with status ",
                 process_exit::kStatus, " ", when)));
  node.own().noteDelivered(report);
  tellLauncher(report);
  node.announceExit();
  exitBy_ = now + kFinalStatusLimit;
}

/// A part that throws at every tick must not keep the others from aborting or ending the process.
void Enforcer::tick(Time now) {
  constexpr Time kTerminationHold = std::chrono::milliseconds(1500);
  advanceAborts(now);
  if (launcherHasError_ && !monitor_.node().own().hasCause()) {
    tellLauncher(nullptr);
  }
  if (exitBy_ && (now >= *exitBy_ || (!dumps_.pending() && !monitor_.reporter().pending() &&
                                      monitor_.network().flushed()))) {
    process_exit::now();
  }
  if (termination::requested() && !terminateAt_) {
    terminateAt_ = now + kTerminationHold - 2 * kTick;
  }
  if (terminateAt_ && now >= *terminateAt_) {
    explainTermination();
    if (now >= *terminateAt_ + 2 * kTick) {  // The explanation has had time to be written.
      termination::release();
    }
  }
}

/// If SIGTERM is being held, says what this rank knows before it dies of that.
void Enforcer::explainTermination() {
  if (termination::requested() && !std::exchange(explained_, true) &&
      !monitor_.reporter().printAll()) {
    Ranks gone;
    for (const auto& [rank, departure] : monitor_.node().peers().departures()) {
      gone.push_back(rank);
    }
    monitor_.reporter().announce(notice(
        "terminated"_finding,
        cat("rank ", monitor_.rank(), " was terminated after ", rankList(gone), " had ended")));
  }
}

void Enforcer::end(Lock& lock) {
  abortAtDeadlines();
  explainTermination();
  lock.unlocked([&] { monitor_.reporter().await(); });
  termination::release();
}

}  // namespace checked_nccl
