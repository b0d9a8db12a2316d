#pragma once

// Reports from before there is a job to make them.

#include "core/base/types.hpp"
#include "runtime/enforce/enforcer.hpp"
#include "runtime/monitor/reporter.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/settings.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

/// For a process that has no job to do it.
inline void announceAlone(const Settings& settings, Finding finding) {
  const auto reporter = std::make_shared<Reporter>(settings.reportDir);
  reporter->announce(std::move(finding));
  reporter->await();
}

/// Saves the report, and throws it as the program's error.
[[noreturn]] inline void raiseStartupFailure(const Settings& settings,
                                             const StartupFailure& failure) {
  const ReportPtr report = render(failure.finding, failure.id);
  const auto reporter = std::make_shared<Reporter>(settings.reportDir);
  reporter->save(report);
  reporter->tellLauncher(settings.errorFile, report);
  reporter->await();
  std::rethrow_exception(Enforcer::errorOf(report));
}

/// Waits until `connect` can reach the store at `address`. It returns why it cannot, or else "".
inline void awaitStore(const Settings& settings, const Process& self, const std::string& address,
                       Time timeout, FunctionRef<std::string()> connect) {
  using namespace std::chrono_literals;
  timeout = std::min(timeout, settings.longestTimeout);
  const Time start = monotonicNow();
  bool noticed = false;
  for (std::string why = connect(); !why.empty(); why = connect()) {
    const Time waited = monotonicNow() - start;
    if (waited >= timeout || (waited >= settings.stall && !std::exchange(noticed, true))) {
      Finding finding = describeUnreachableStore(self, interpreter().site(), address, why);
      finding.sinceEpoch = sinceEpoch();
      if (waited >= timeout) {
        raiseStartupFailure(settings, {std::move(finding), randomNumber()});
      }
      finding.outcome = cat("Still trying; this becomes an error after ", seconds(timeout), ".");
      announceAlone(settings, asStall("startup_stall"_finding, "stall at start-up", finding));
    }
    interpreter().checkInterrupt();
    sleepFor(std::clamp<Time>(waited / 8, 10ms, 1s));
  }
  if (noticed) {
    announceAlone(settings, withdrawal(cat("rank ", self.rank, " reached the store after ",
                                           seconds(monotonicNow() - start))));
  }
}

}  // namespace checked_nccl
