#pragma once

// A job that cannot form.

#include <stdexcept>
#include <utility>

#include "core/protocol/arrivals.hpp"

namespace checked_nccl {

/// What a process knows of how its job is being formed.
struct Startup {
  std::string call;              ///< "init_process_group"
  bool firstHostsStore = false;  ///< So rank 0 is running if the store answers.
  SitePtr site = unknownSite();
};

/// `arrived` must not be empty.
Arrivals countArrivals(const std::vector<Arrival>& arrived);

/// Nothing if all have come, and agree.
std::optional<Finding> diagnoseStartup(const Arrivals& arrivals, const Startup& startup);

/// This rank cannot connect to the store at `address`.
Finding describeUnreachableStore(const Process& self, const SitePtr& site,
                                 const std::string& address, const std::string& why);

/// Thrown for a finding of kind `Startup`. Ranks that have the same finding have the same id.
struct StartupFailure : std::runtime_error {
  StartupFailure(Finding found, std::uint64_t reportId)
      : std::runtime_error(found.summary), finding(std::move(found)), id(reportId) {}

  Finding finding;
  std::uint64_t id;
};

}  // namespace checked_nccl
