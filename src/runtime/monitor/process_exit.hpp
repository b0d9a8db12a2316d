#pragma once

#include "core/node.hpp"
#include "runtime/monitor/reporter.hpp"

namespace checked_nccl {

/// Ends the process where an error cannot reach the program, and lets a held SIGTERM through.
class ProcessExit {
 public:
  ProcessExit(Node& node, Reporter& reporter) : node_(node), reporter_(reporter) {}

  /// Says farewell, and ends the process with status 70 soon after. `when` ends the explanation.
  void begin(const ReportPtr& report, const std::string& when, Time now);

  /// `saving` says that the farewell is unheard, or a backend is still writing its own account.
  void tick(Time now, bool saving);

  /// If SIGTERM is being held, says what this rank knows before it dies of that.
  void explainTermination();

 private:
  Node& node_;
  Reporter& reporter_;
  std::optional<Time> exitBy_;
  std::optional<Time> terminateAt_;
  bool explained_ = false;
};

}  // namespace checked_nccl
