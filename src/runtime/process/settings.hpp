#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/call/vote.hpp"
#include "core/protocol/sample.hpp"
#include "core/protocol/summary.hpp"
#include "core/report/suppressions.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {

enum class LaunchPolicy : std::uint8_t { Defer, Gate, Watch, Predict };

/// The CHECKED_NCCL* environment variables. docs/reference.md describes each.
struct Settings {
  std::optional<bool> enabled;
  std::string reportDir;
  SitePolicy sites = SitePolicy::Warn;
  std::optional<LaunchPolicy> launch;
  Time stall = std::chrono::seconds(30);
  Time exitAfter = std::chrono::seconds(10);
  Time longestTimeout = kForever;
  bool traceAtExit = false;
  bool debug = false;
  ValueChecks values;
  ReplicaPolicy replicas = ReplicaPolicy::Warn;
  std::string hostLabel;
  InterfaceSettings interfaces;
  std::vector<std::string> warnings;
  std::string suppressionsFile;
  bool observes = false;
  std::string unusable;  ///< Under `observe`, in place of the error for a bad value.
  std::shared_ptr<Suppressions> suppressions;  ///< Null until they are read, or if there are none.

  /// Throws std::invalid_argument, naming the setting and its choices, for a bad value.
  static Settings parse(const std::map<std::string, std::string>& environment);
  static Settings fromEnvironment();

  /// Once for a job. Throws std::invalid_argument, naming the file and any bad line.
  void readSuppressions();
  std::vector<Suppressed> suppressed() const {
    return suppressions ? suppressions->counts() : std::vector<Suppressed>{};
  }

  /// For meeting `members` under these settings, which the meeting compares.
  MeetingRequest meetingOf(const Ranks& members, Rank self, Time timeout,
                           Carriers carriers = {}) const;
};

/// From "1", "0" or a list such as "finite,result". Returns nothing for any other text.
std::optional<ValueChecks> parseValueChecks(const std::string& text);

}  // namespace checked_nccl
