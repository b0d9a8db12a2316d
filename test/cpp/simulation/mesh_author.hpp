#pragma once

#include <random>

#include "simulation/scenarios.hpp"

namespace checked_nccl::test {

/// Writes a training job on GPUs, whose groups overlap at random. In one step one rank has a fault.
class MeshAuthor {
 public:
  enum class Fault : std::uint8_t {
    EndlessKernel,
    FailedGpu,
    DeadLinks,
    LongKernel,
    SlowHost,
    Skip
  };

  explicit MeshAuthor(std::uint64_t seed) : random_(seed) {
    fault = static_cast<Fault>(below(6));
    Ranks all(3 + below(8));
    std::iota(all.begin(), all.end(), 0);
    culprit = all[below(all.size())];
    scenario.groups = {{all, true}};
    for (std::size_t more = 1 + below(4); more > 0; --more) {
      std::ranges::shuffle(all, random_);
      scenario.groups.push_back(
          {Ranks(all.begin(), all.begin() + 2 + (below(4) < 2 ? 0 : std::ssize(all) / 3)), true});
    }
    // A pair that it is in, so that it can skip a call of all and then wait for one of those.
    scenario.groups.push_back({{culprit, (culprit + 1) % static_cast<Rank>(all.size())}, true});
    scenario.programs.resize(all.size());
    writeSteps();
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      scenario.hosts.push_back(below(3));
    }
    scenario.armable = all;
    scenario.timeout = 20s;
    scenario.longestDelay = std::array<Time, 2>{100us, 5ms}.at(below(2));
    scenario.policy =
        std::array{LaunchPolicy::Gate, LaunchPolicy::Watch, LaunchPolicy::Predict}.at(below(3));
    scenario.throughWire = below(10) == 0;
  }

  Fault fault = Fault::EndlessKernel;
  Rank culprit = 0;
  Scenario scenario;

 private:
  static constexpr std::size_t kSteps = 6;
  static constexpr std::size_t kFaultyStep = 4;

  std::size_t below(std::size_t bound) { return random_() % bound; }
  std::vector<Step>& programOf(Rank rank) {
    return scenario.programs[static_cast<std::size_t>(rank)];
  }

  Step faultyStep() {
    const Time slow = 1s + 100ms * static_cast<int>(below(130));
    switch (fault) {
      case Fault::EndlessKernel:
        return {.type = Step::Type::Compute, .duration = kForever};
      case Fault::FailedGpu:
        return {.type = Step::Type::FailGpu, .duration = 1ms * static_cast<int>(below(300))};
      case Fault::DeadLinks:
        return {Step::Type::DropAll};
      case Fault::LongKernel:
        return {.type = Step::Type::Compute, .duration = slow};
      default:
        return sleeping(fault == Fault::SlowHost ? slow : Time{});
    }
  }

  /// A step begins with a call of the pair and ends with one of all. Each is followed by a wait.
  void writeSteps() {
    std::vector<std::size_t> order = {scenario.groups.size() - 1};
    for (std::size_t more = 1 + below(5); more > 0; --more) {
      order.push_back(1 + below(scenario.groups.size() - 2));
    }
    order.push_back(0);
    std::vector<std::size_t> kinds(order.size());
    std::ranges::generate(kinds, [&] { return below(6); });
    const std::size_t faultyCall = below(order.size());
    for (std::size_t step = 0; step < kSteps; ++step) {
      for (std::size_t i = 0; i < order.size(); ++i) {
        const bool last = i + 1 == order.size();
        if (step == kFaultyStep && i == faultyCall) {
          programOf(culprit).push_back(faultyStep());
        }
        const Ranks& members = scenario.groups[order[i]].members;
        const bool message = kinds[i] == 0 && i != 0 && !last;
        for (const Rank rank : message ? Ranks{members[0], members[1]} : members) {
          if (step == kFaultyStep && last && rank == culprit && fault == Fault::Skip) {
            continue;
          }
          const int line = static_cast<int>(i) + 1;
          const bool first = rank == members[0];
          append(programOf(rank),
                 {{.type = Step::Type::Compute, .duration = 1ms * static_cast<int>(below(20))},
                  onGpu(order[i], message ? makeCall(first ? Op::Send : Op::Recv, {4}, line,
                                                     members[first ? 1 : 0])
                                          : makeCall(Op::AllReduce, {line}, line))});
          if (kinds[i] == 1 || i == 0 || last) {
            programOf(rank).push_back({Step::Type::WaitAll});
          }
        }
      }
    }
  }

  std::mt19937_64 random_;
};

}  // namespace checked_nccl::test
