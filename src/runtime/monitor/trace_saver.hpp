#pragma once

#include <unistd.h>

#include <csignal>
#include <list>

#include "core/node.hpp"
#include "os/signals.hpp"
#include "runtime/monitor/reporter.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/settings.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

inline Stack whereTheProgramIs() {
  const ThreadSample sample = interpreter().sampleThreads().value_or(ThreadSample{});
  const auto main = std::ranges::find(sample.threads, true, &ThreadState::main);
  return main != sample.threads.end() ? main->stack : Stack{};
}

/// Leaves this rank's trace in the report folder: with a finding, at a stall, before a signal takes
/// effect, and at the end. Guarded by the job's lock.
class TraceSaver {
 public:
  TraceSaver(const Settings& settings, Node& node, Reporter& reporter)
      : settings_(settings), node_(node), reporter_(reporter) {}

  /// The job has formed. One rank of each host `tidies` the folder.
  void begin(std::uint64_t job, bool tidies, Time now) {
    job_ = job;
    began_ = now;
    if (!settings_.policy.enforced()) {
      delayAborts();
    }
    if (settings_.reportDir.empty()) {
      return;
    }
    delays_.emplace_back(SIGTERM);
    delays_.emplace_back(SIGINT);
    if (tidies) {
      Threads::run(Task::Output, [folder = settings_.reportDir] { pruneEvidence(folder); });
    }
  }

  /// Once a GPU has failed, torch aborts the process at many places, and says why to no peer.
  void delayAborts() {
    if (std::ranges::count(delays_, SIGABRT, &SignalDelay::signal) == 0) {
      delays_.emplace_back(SIGABRT);
    }
  }

  /// Its first rendezvous; 0 until then.
  std::uint64_t job() const { return job_; }
  Time began() const { return began_; }

  TraceFile onRequest() {
    return {traceName(), renderTrace(header("request"), node_.lanes().traces())};
  }

  void noteFinding() { save("finding"); }

  void noteStall() { save("stall"); }

  void tick(Time now) {
    for (SignalDelay& delay : delays_) {
      const bool aborting = delay.running() && delay.signal() == SIGABRT;
      if (aborting && node_.own().gpuHasFailed() && now >= delayEnd_ - kHardwareWait &&
          !node_.peers().hasLeft()) {
        node_.announceExit();
      }
      if (delay.running() &&
          (now >= delayEnd_ || !(reporter_.pending() || (aborting && mayYetReport(now))))) {
        delay.end();
        beingStopped_ = false;
      }
    }
    takeSignals(now);
  }

  /// Whether a signal that no peer's end has caused is waiting for the trace. The peers then most
  /// likely have it too, and their ends would be no fault.
  bool isBeingStopped() const { return beingStopped_; }

  /// The job is over. Call `letSignalsPass` when the reporter has written what this gives it.
  void noteEnd() {
    takeSignals(monotonicNow());
    // The trace of a signal still shows the calls that the program was in.
    if ((settings_.traceAtExit || node_.own().leavesInError()) &&
        callsAtSignal_ != node_.own().calls()) {
      save(reporter_.saved().empty() ? "exit" : "finding");
    }
  }

  void letSignalsPass() { delays_.clear(); }

 private:
  static constexpr Time kLongestDelay = std::chrono::seconds(1);

  std::string traceName() const {
    return cat("trace-", hex(job_), "-rank", node_.peers().self(), ".json");
  }

  TraceHeader header(const char* reason) {
    const StatusPtr status = node_.own().answer({});
    TraceHeader made{.job = job_,
                     .rank = status->rank,
                     .worldSize = node_.peers().known().size(),
                     .host = hostName(),
                     .pid = ::getpid(),
                     .reason = reason,
                     .reports = reporter_.saved(),
                     .repeats = reporter_.repeats(),
                     .now = status->now,
                     .sinceEpoch = sinceEpoch(),
                     .began = began_,
                     .enforced = settings_.policy.enforced(),
                     .suppressed = settings_.suppressed()};
    for (const std::span<const Wait> waits : {std::span(status->waits), status->oldestLaunch()}) {
      for (const Wait& wait : waits) {
        made.waits.push_back(
            {wait.callId, wait.call, status->now - wait.submitted, wait.launch != 0, wait.matched});
      }
    }
    return made;
  }

  void save(const char* reason, const char* signal = "") {
    if (settings_.reportDir.empty()) {
      return;
    }
    TraceHeader made = header(reason);
    made.signal = signal;
    // A rank that is in no call may be the one that the others are waiting for.
    const bool looks = made.waits.empty() && (made.reason == "stall" || made.reason == "signal");
    reporter_.save(traceName(),
                   [made = std::move(made), lanes = node_.lanes().traces(), looks]() mutable {
                     made.at = looks ? whereTheProgramIs() : Stack{};
                     return renderTrace(made, lanes);
                   });
  }

  void takeSignals(Time now) {
    for (SignalDelay& delay : delays_) {
      if (!delay.take()) {
        continue;
      }
      const int signal = delay.signal();
      save("signal", signal == SIGTERM ? "SIGTERM" : signal == SIGINT ? "SIGINT" : "SIGABRT");
      delayEnd_ = now + kLongestDelay;
      callsAtSignal_ = node_.own().calls();
      beingStopped_ = signal != SIGABRT && node_.peers().departures().empty();
      node_.lanes().flushVotes(now);
      std::ignore = node_.own().answer({});  // That has the GPU inspected.
    }
  }

  /// Gloo aborts the process at many a mismatch, sooner than the ranks can say what differed.
  bool mayYetReport(Time now) {
    return !node_.lanes().pendingCalls().empty() || node_.own().gpuHasFailed() ||
           (node_.lanes().anyOnGpu() && now < delayEnd_ - kLongestDelay + kHardwareWait);
  }

  const Settings& settings_;
  Node& node_;
  Reporter& reporter_;
  std::uint64_t job_ = 0;
  Time began_{};
  std::list<SignalDelay> delays_;
  Time delayEnd_{};
  bool beingStopped_ = false;
  std::optional<std::uint64_t> callsAtSignal_;
};

}  // namespace checked_nccl
