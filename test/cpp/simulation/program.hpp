#pragma once

// One rank's program: it carries out a scenario's steps, and uses the runtime as src/c10d does.

#include <functional>
#include <map>
#include <set>

#include "runtime/job/claims.hpp"
#include "simulation/backends.hpp"

namespace checked_nccl::test {

/// The part of a store that one group uses.
class GroupStore final : public Store {
 public:
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::vector<std::string>> tryGet(
      const std::vector<std::string>& /*keys*/) override {
    return std::nullopt;
  }
  std::string claim(const std::string& key, const std::string& value) override {
    return values_.emplace(key, value).first->second;
  }

  std::int64_t count(const std::string& /*key*/) override { return 1; }

 private:
  std::map<std::string, std::string> values_;
};

/// What the programs of one run share.
struct Cluster {
  World& world;
  CpuBackend cpu{world};
  GpuBackend gpu{world};
  LaunchLog launches{world};
  std::map<std::size_t, GroupStore> stores;
  std::set<Pairing> spoilt;
  std::size_t resting = 0;  ///< Programs that have ended, frozen, or stopped after an error.
};

/// Starts the rank's job, and returns what its main thread runs.
std::function<void()> startProgram(Cluster& cluster, Rank rank);

}  // namespace checked_nccl::test
