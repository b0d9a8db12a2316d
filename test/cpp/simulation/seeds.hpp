#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "core/base/types.hpp"

namespace checked_nccl::test {

/// Fails for each seed of which `violationOf` says anything.
///
/// SIMULATION_SEEDS sets how many are run, SIMULATION_FIRST where they start, and
/// SIMULATION_FAILURES after how many failures they stop.
inline void forEachSeed(FunctionRef<std::string(std::uint64_t)> violationOf) {
  const auto setting = [](const char* name, std::uint64_t fallback) -> std::uint64_t {
    const char* value = std::getenv(name);
    return value != nullptr ? std::stoull(value) : fallback;
  };
  const std::uint64_t first = setting("SIMULATION_FIRST", 0);
  const std::uint64_t end = first + setting("SIMULATION_SEEDS", 3000);
  const std::uint64_t mostFailures = setting("SIMULATION_FAILURES", 5);
  for (std::uint64_t seed = first, failures = 0; seed < end && failures < mostFailures; ++seed) {
    if (const std::string violation = violationOf(seed); !violation.empty()) {
      ++failures;
      ADD_FAILURE() << violation;
    }
  }
}

}  // namespace checked_nccl::test
