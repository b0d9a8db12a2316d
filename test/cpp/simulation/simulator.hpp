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
  bool touched = false;  ///< The program spoils the buffer of this call, which is audited.
};

struct Scenario {
  std::vector<std::uint64_t> hosts;  ///< By rank.
  std::vector<Ranks> groups;
  std::vector<std::vector<Step>> programs;  ///< By rank.
  Time timeout{};
  Time longestDelay{};
  bool throughWire = false;  ///< Encode and decode every message, which is slower.
  Time hop{};                ///< Where set, every delay is exactly this.
  bool aborts = false;  ///< A rank with an error leaves only once it may abort its failed groups.
  Ranks connectors;     ///< These begin by asking the first group to connect its backend.
  bool untilRaised = false;  ///< Stop once every living rank has raised, without the farewells.
};

struct Outcome {
  std::map<std::uint64_t, ReportPtr> reports;  ///< Those that were raised, by id.
  std::size_t raisers = 0;
  std::vector<std::string> violations;
  Ranks connected;  ///< A rank for each time that one was told to connect a backend.
  Time lastRaise{};
  Time lastMatch{};                  ///< When the last rank learnt that a collective was agreed.
  std::size_t mostVoteMessages = 0;  ///< The most that any one rank sent,
  std::size_t mostPeers = 0;         ///< and the most ranks that any one sent messages to.
};

using Tap = std::function<void(const Message&)>;

Outcome simulate(const Scenario& scenario, std::uint64_t seed, const Tap& tap = {});

}  // namespace checked_nccl::test
