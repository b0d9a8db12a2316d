#pragma once

// Written scenarios that more than one test runs.

#include <numeric>

#include "calls.hpp"
#include "core/base/ranks.hpp"
#include "samples.hpp"
#include "simulation/scale.hpp"

namespace checked_nccl::test {

using namespace std::chrono_literals;

inline Step sleeping(Time duration) { return {.type = Step::Type::Sleep, .duration = duration}; }

/// More ranks than one tells itself, which all outlast the news.
inline Scenario connecting(const Ranks& connectors) {
  constexpr std::size_t kRanks = 70;
  Scenario scenario{.hosts = std::vector<std::uint64_t>(kRanks),
                    .groups = {{Ranks(kRanks)}},
                    .programs = {kRanks, {sleeping(2s)}},
                    .timeout = 60s,
                    .longestDelay = 60ms};
  std::iota(scenario.groups[0].members.begin(), scenario.groups[0].members.end(), 0);
  for (const Rank rank : connectors) {
    auto& program = scenario.programs[static_cast<std::size_t>(rank)];
    program.insert(program.begin(), {Step::Type::Connect});
  }
  return scenario;
}

/// Each of the other ranks waits for the last, in a group of the two. That one sleeps for 40 s.
inline Scenario stalling(Rank size) {
  Scenario scenario = largeJob(size, 0);
  scenario.untilRaised = false;
  scenario.programs.back().push_back({.type = Step::Type::Sleep, .duration = 40s});
  for (Rank rank = 1; rank + 1 < size; ++rank) {
    const Step call{.group = scenario.groups.size(), .call = shared(makeCall(Op::AllReduce, {4}))};
    scenario.groups.push_back({.members = {rank, size - 1}});
    scenario.programs[static_cast<std::size_t>(rank)] = {
        call, {.type = Step::Type::Sleep, .duration = 1s}};
    scenario.programs.back().push_back(call);
  }
  scenario.programs.front().push_back({.type = Step::Type::Sleep, .duration = 45s});
  return scenario;
}

/// Rank 0 times out on rank 1, which has an error in another group and sleeps on.
inline Scenario failingElsewhere() {
  const auto call = [](std::size_t group, std::int64_t size) {
    return Step{.group = group, .call = shared(makeCall(Op::AllReduce, {size})), .blocking = false};
  };
  return {.hosts = {0, 1, 2},
          .groups = {{{0, 1}}, {{1, 2}}},
          .programs = {{call(0, 1)}, {call(1, 1), sleeping(10s)}, {call(1, 2), sleeping(10s)}},
          .timeout = 6s,
          .hop = 100us};
}

/// Three steps of training. In those from `from` on, one parameter of the culprit differs.
inline Scenario drifting(Rank size, Rank culprit, std::uint64_t from, std::size_t tensors = 2) {
  Scenario scenario = largeJob(size, 0);
  scenario.hop = {};
  scenario.longestDelay = 20ms;
  scenario.untilRaised = false;
  scenario.throughWire = true;
  for (Rank rank = 0; rank < size; ++rank) {
    for (std::uint64_t step = 1; step <= 3; ++step) {
      std::vector weights(tensors, static_cast<float>(step));
      weights.back() += rank == culprit && step >= from ? 1 : 0;
      append(scenario.programs[static_cast<std::size_t>(rank)],
             {{.call = shared(makeCall(Op::AllReduce, {4}))},
              {.type = Step::Type::Sample, .sample = sampleOf(step, weights)}});
    }
  }
  return scenario;
}

/// Rank 1 drops the Works of two sends from one line. Rank 2 takes them later.
inline Scenario dropping() {
  Scenario scenario = largeJob(3, 0);
  scenario.untilRaised = false;
  scenario.programs[0] = scenario.programs[2] = {sleeping(100ms)};
  for (const int tag : {1, 2}) {
    append(scenario.programs[1],
           {{.call = shared(makeCall(Op::Send, {4}, 1, 2, tag)), .blocking = false},
            {Step::Type::Drop}});
    scenario.programs[2].push_back({.call = shared(makeCall(Op::Recv, {4}, 2, 1, tag))});
  }
  return scenario;
}

}  // namespace checked_nccl::test
