#pragma once

// Runs the real protocol code of many ranks on one thread, in simulated time. The seed fixes every
// delay, so a failure can be replayed.

#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "core/node.hpp"

namespace checked_nccl::test {

struct Step {
  enum class Type : std::uint8_t { Call, WaitAll, Sleep, Exit, Raise, Die, Freeze, CutOffHost };

  Type type = Type::Call;
  std::size_t group = 0;
  CallPtr call;
  bool blocking = true;
  Time duration{};
};

struct Scenario {
  std::vector<std::uint64_t> hosts;  ///< By rank.
  std::vector<Ranks> groups;
  std::vector<std::vector<Step>> programs;  ///< By rank.
  Time timeout{};
  Time longestDelay{};
  bool throughWire = false;  ///< Encode and decode every message, which is slower.
};

struct Outcome {
  std::map<std::uint64_t, ReportPtr> reports;  ///< Those that were raised, by id.
  std::size_t raisers = 0;
  std::vector<std::string> violations;
};

using Tap = std::function<void(const Message&)>;

Outcome simulate(const Scenario& scenario, std::uint64_t seed, const Tap& tap = {});

}  // namespace checked_nccl::test
