#include "runtime/monitor/process_exit.hpp"

#include "core/base/check.hpp"
#include "core/base/timing.hpp"
#include "os/exit_handler.hpp"
#include "os/signals.hpp"

namespace checked_nccl {

void ProcessExit::begin(const ReportPtr& report, const std::string& when, Time now) {
  if (exitBy_) {
    return;
  }
  RARE_BRANCH("a process that is blocked behind its GPU is ended");
  reporter_.print(cat("checked_nccl: rank ", node_.peers().self(),
                      " has not seen this error, and is probably blocked behind the operation. "
                      "Ending it with status ",
                      process_exit::kStatus, " ", when));
  node_.own().noteDelivered(report);
  node_.own().noteExiting();
  node_.peers().sayFarewell(node_.own().farewell());
  exitBy_ = now + kFarewellLimit;
}

void ProcessExit::tick(Time now, bool saving) {
  constexpr Time kTerminationHold = std::chrono::milliseconds(1500);
  const bool written = !saving && !reporter_.pending();
  if (exitBy_ && (written || now >= *exitBy_)) {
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

void ProcessExit::explainTermination() {
  if (termination::requested() && !std::exchange(explained_, true) && !reporter_.printAll()) {
    Ranks gone;
    for (const auto& [rank, departure] : node_.peers().departures()) {
      gone.push_back(rank);
    }
    reporter_.print(cat("checked_nccl: notice: rank ", node_.peers().self(),
                        " was terminated after ", rankList(gone), " had ended"));
  }
}

}  // namespace checked_nccl
