#pragma once

// Large jobs for the simulator: 8 ranks to a host, and 100 microseconds for every hop.

#include "calls.hpp"
#include "core/base/ranks.hpp"
#include "simulation/simulator.hpp"

namespace checked_nccl::test {

inline constexpr Time kHop = std::chrono::microseconds(100);

/// Every rank makes `calls` all_reduces.
inline Scenario largeJob(Rank size, std::size_t calls, Rank ranksPerHost = 8) {
  Scenario scenario{
      .groups = {{}}, .timeout = std::chrono::seconds(60), .hop = kHop, .untilRaised = true};
  const Step call{.call = shared(makeCall(Op::AllReduce, {4}))};
  for (Rank rank = 0; rank < size; ++rank) {
    scenario.hosts.push_back(static_cast<std::uint64_t>(rank / ranksPerHost));
    scenario.groups[0].members.push_back(rank);
    scenario.programs.emplace_back(calls, call);
  }
  return scenario;
}

/// The job's ranks stop after their calls, so that the outcome counts nothing else.
inline Outcome simulateAgreement(Scenario scenario) {
  for (std::vector<Step>& program : scenario.programs) {
    program.push_back({Step::Type::Freeze});
  }
  return simulate(scenario, 1);
}

inline Step onGpu(std::size_t group, Call call) {
  call.device = "cuda";
  call.onGpu = call.mayRunAhead = true;
  return {.group = group, .call = shared(std::move(call))};
}

/// The same job on GPUs, which predicts if it has several hosts.
inline Scenario steadyJob(Rank size, std::size_t calls, Rank ranksPerHost) {
  Scenario scenario = largeJob(size, 0, ranksPerHost);
  scenario.groups[0].onGpu = true;
  std::ranges::fill(scenario.programs, std::vector(calls, onGpu(0, makeCall(Op::AllReduce, {4}))));
  return scenario;
}

/// Those of the rank that sends most, wake-ups included, with a call each millisecond.
inline double messagesPerPredictedCall(Rank size, Rank ranksPerHost = 8) {
  constexpr std::size_t kCalls = 512;
  const auto messages = [&](std::size_t calls) {
    Scenario scenario = steadyJob(size, 1, ranksPerHost);
    for (std::vector<Step>& program : scenario.programs) {
      while (program.size() < 2 * calls) {
        append(program, {{.type = Step::Type::Sleep, .duration = std::chrono::milliseconds(1)},
                         program.front()});
      }
    }
    return static_cast<double>(simulateAgreement(scenario).mostMessages);
  };
  return (messages(64 + kCalls) - messages(64)) / kCalls;
}

/// `culprit` takes the step `instead` of the second call.
inline Outcome simulateFault(Rank size, Rank culprit, const Step& instead, const Tap& tap = {}) {
  Scenario scenario = largeJob(size, 2);
  scenario.programs[static_cast<std::size_t>(culprit)].back() = instead;
  return simulate(scenario, 1, tap);
}

inline Step otherShape() { return {.call = shared(makeCall(Op::AllReduce, {3}))}; }

}  // namespace checked_nccl::test
