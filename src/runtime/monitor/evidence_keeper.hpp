#pragma once

#include <list>

#include "core/node.hpp"
#include "os/signals.hpp"
#include "runtime/monitor/reporter.hpp"
#include "runtime/process/settings.hpp"

namespace checked_nccl {

/// Leaves this rank's trace in the report folder: with a finding, at a stall, before a signal takes
/// effect, and at the end. Guarded by the job's lock.
class EvidenceKeeper {
 public:
  EvidenceKeeper(const Settings& settings, Node& node, Reporter& reporter)
      : settings_(settings), node_(node), reporter_(reporter) {}

  /// The job has formed. One rank of each host `tidies` the folder.
  void begin(std::uint64_t job, bool tidies, Time now);

  /// Its first meeting; 0 until then.
  std::uint64_t job() const { return job_; }
  Time began() const { return began_; }

  TraceFile onRequest();
  void noteFinding() { save("finding"); }

  void noteStall() { save("stall"); }
  void tick(Time now);

  /// Whether a signal that no peer's end has caused is waiting for the trace. The peers then most
  /// likely have it too, and their ends would be no fault.
  bool isBeingStopped() const { return beingStopped_; }

  /// The job is over. Call `letSignalsPass` when the reporter has written what this gives it.
  void noteEnd();
  void letSignalsPass() { graces_.clear(); }

 private:
  std::string traceName() const;
  TraceHeader header(const char* reason);
  void save(const char* reason, const char* signal = "");
  void takeSignals(Time now);
  bool mayYetReport(const SignalGrace& grace);

  const Settings& settings_;
  Node& node_;
  Reporter& reporter_;
  std::uint64_t job_ = 0;
  Time began_{};
  std::list<SignalGrace> graces_;
  Time graceEnd_{};
  bool beingStopped_ = false;
  std::optional<std::uint64_t> callsAtSignal_;
};

}  // namespace checked_nccl
