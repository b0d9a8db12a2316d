#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/call/vote.hpp"
#include "core/protocol/lane_policy.hpp"
#include "core/protocol/sample.hpp"
#include "core/protocol/summary.hpp"
#include "core/report/suppressions.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {

/// The CHECKED_NCCL* environment variables. docs/reference.md describes each.
struct Settings {
  std::optional<bool> enabled;
  std::string reportDir;
  std::string errorFile;  ///< Where torchrun looks for the cause of this process's end.
  LanePolicy policy;
  bool launchIsSet = false;  ///< If not, `Job::open` chooses for each lane.
  Time stall = std::chrono::seconds(30);
  Time exitAfter = std::chrono::seconds(10);
  Time longestTimeout = kForever;
  bool traceAtExit = false;
  bool debug = false;
  ValueChecks values;
  std::string hostLabel;
  InterfaceSettings interfaces;
  std::vector<std::string> warnings;
  std::string suppressionsFile;
  std::string unusable;  ///< In place of the error for a bad value, if nothing is enforced.
  std::shared_ptr<Suppressions> suppressions;  ///< Null until they are read, or if there are none.

  /// Throws std::invalid_argument, naming the setting and its choices, for a bad value.
  static Settings parse(const std::map<std::string, std::string>& environment);
  static Settings fromEnvironment();

  /// Once for a job. Throws std::invalid_argument, naming the file and any bad line.
  void readSuppressions();
  std::vector<Suppressed> suppressed() const {
    return suppressions ? suppressions->counts() : std::vector<Suppressed>{};
  }

  /// For a rendezvous with `members` under these settings, which the rendezvous compares.
  RendezvousRequest rendezvousOf(const Ranks& members, Rank self, Time timeout,
                                 Carriers carriers = {}) const;
};

/// From "1", "0" or a list such as "finite,result". Returns nothing for any other text.
std::optional<ValueChecks> parseValueChecks(const std::string& text);

}  // namespace checked_nccl
