#include "runtime/enforce/enforcer.hpp"

#include "os/exit_handler.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

std::exception_ptr Enforcer::errorOf(const ReportPtr& report) {
  return interpreter().error(report);
}

void Enforcer::failExitStatus() { process_exit::fail(); }

void Enforcer::runUntilExit(std::function<void()> task) {
  Threads::run(Task::Gpu,
               [task = std::move(task), busy = process_exit::skipTeardown()] { task(); });
}

std::unique_ptr<InterruptWatch> Enforcer::watchInterrupts() {
  return std::make_unique<InterruptWatch>();
}

void Enforcer::deliver(Lock& lock, const ReportPtr& report) {
  OwnStatus& own = monitor_.node().own();
  own.noteDelivered(report);
  for (const auto& [id, guard] : guards_) {
    if (guard.failed && guard.lane.failure().report->id == report->id) {
      monitor_.attempt([&, &failed = guard] { failLaterLaunches(failed, false); });
    }
  }
  deliveredAt_.try_emplace(report->id, own.activity());
  monitor_.reporter().save(report);
  lock.unlocked([&] { monitor_.reporter().await(); });
}

void Enforcer::raise(Lock& lock, const ReportPtr& report) {
  deliver(lock, report);
  if (exitBy_) {  // A peer's end has unblocked the program, too late: the monitor ends it by then.
    lock.unlocked([] { sleepFor(4 * kFinalStatusLimit); });
  }
  std::vector<Dump> dumps = std::exchange(lackingStacks_, {});
  lock.unlocked([&] {
    for (const Dump& dump : std::exchange(dumps, {})) {
      dump(true);
    }
  });
  std::rethrow_exception(errorOf(report));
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
                 " has not seen this error, and is probably blocked behind the operation. "
                 "Ending it with status ",
                 process_exit::kStatus, " ", when)));
  node.own().noteDelivered(report);
  node.own().noteExiting();
  node.peers().sendFinalStatus(node.own().finalStatus());
  exitBy_ = now + kFinalStatusLimit;
  // The interpreter will not be taken apart now, so a worker may enter it.
  for (const Dump& dump : lackingStacks_) {
    dumpOnWorker(dump, true);
  }
}

/// A part that throws at every tick must not keep the others from aborting or ending the process.
void Enforcer::tick(Time now) {
  constexpr Time kTerminationHold = std::chrono::milliseconds(1500);
  for (auto& entry : guards_) {
    if (entry.second.failed) {
      monitor_.attempt([&] {
        advance(entry.second, false, now);
        enforceDeadline(entry.second, now);
      });
    }
  }
  if (hasAborts() && now >= monitor_.node().abortBarrier().heldUntil() && !dumps_.pending()) {
    startAborts({});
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
  startAborts(monitor_.node().abortBarrier().heldUntil() - monotonicNow());
  explainTermination();
  lock.unlocked([&] { monitor_.reporter().await(); });
  termination::release();
}

}  // namespace checked_nccl
