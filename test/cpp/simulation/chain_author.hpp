#pragma once

#include <random>

#include "simulation/scenarios.hpp"

namespace checked_nccl::test {

/// Writes a job that passes a sum along a chain of up to eight GPU groups, each of which shares a
/// rank with the next. The first group has a fault, when all the others have launched their calls.
class ChainAuthor {
 public:
  enum class Fault : std::uint8_t { Shape, Death, Abort, AbortOfAll, Link, ClosedGroup };

  explicit ChainAuthor(std::uint64_t seed) : calm(seed % 3 == 0), random_(seed) {
    fault = static_cast<Fault>(below(6));
    Rank size = 2;  // Rank 0 is only in the first group, and comes late.
    for (std::size_t count = 1 + below(8); count > 0; --count) {
      Ranks members = scenario.groups.empty() ? Ranks{0, 1} : Ranks{size - 1};
      // One group in ten is large enough for a tree with ranks in between.
      for (std::size_t more = below(10) == 0 ? 12 : 1 + below(2); more > 0; --more) {
        members.push_back(size++);
      }
      std::ranges::shuffle(members, random_);
      scenario.groups.push_back({std::move(members), true});
    }
    for (Rank rank = 0; rank < size; ++rank) {
      scenario.hosts.push_back(below(3));
      scenario.programs.push_back(rank == 0 ? lateProgram() : programOf(rank));
      if (calm || below(5) != 0) {
        scenario.armable.push_back(rank);
      }
    }
    for (std::size_t deaths = calm ? 0 : below(3); deaths > 0; --deaths) {
      std::vector<Step>& program = scenario.programs[below(scenario.programs.size())];
      program.insert(program.begin(),
                     {.type = Step::Type::DieLater, .duration = kFaultAt + upTo(3s)});
    }
    scenario.timeout = 60s;
    scenario.longestDelay = std::array<Time, 3>{100us, 5ms, 60ms}.at(below(calm ? 2 : 3));
    scenario.policy = below(2) == 0 ? LaunchPolicy::Gate : LaunchPolicy::Watch;
    scenario.echoes = below(2) == 0;
    scenario.lingers = below(2) == 0;
    scenario.destroys = below(2) == 0;
    scenario.resets = !calm && below(3) == 0;
    scenario.refusesThreads = below(3) == 0;
    scenario.throughWire = below(20) == 0;
  }

  /// Every rank can be armed and waits for its GPU, and none dies unless that is the fault.
  const bool calm;
  Fault fault = Fault::Shape;
  Scenario scenario;

 private:
  static constexpr Time kFaultAt = 3s;

  std::size_t below(std::size_t bound) { return random_() % bound; }
  Time upTo(Time most) { return most * static_cast<long>(below(1000)) / 1000; }
  static Step sum(std::size_t group, std::int64_t size = 1) {
    return onGpu(group, makeCall(Op::AllReduce, {size}));
  }

  std::vector<Step> lateProgram() const {
    switch (fault) {
      case Fault::Shape:
        return {sleeping(kFaultAt), sum(0, 2), {Step::Type::WaitAll}};
      case Fault::Death:
        return {sleeping(kFaultAt), {Step::Type::Die}};
      case Fault::Link:
        return {sleeping(kFaultAt), {Step::Type::BreakNccl}, sum(0), {Step::Type::WaitAll}};
      case Fault::ClosedGroup:
        return {sleeping(kFaultAt), {Step::Type::Abandon}, sleeping(20s)};
      default:
        return {sleeping(20s), sum(0), {Step::Type::WaitAll}};
    }
  }

  std::vector<Step> programOf(Rank rank) {
    std::vector<std::size_t> own;
    std::vector<Step> program;
    for (std::size_t group = 0; group < scenario.groups.size(); ++group) {
      if (contains(scenario.groups[group].members, rank)) {
        own.push_back(group);
        program.push_back(sum(group));
      }
    }
    // The rank that aborts is in the first group, and in the second if there is one.
    if ((fault == Fault::Abort || fault == Fault::AbortOfAll) &&
        rank == std::ranges::max(scenario.groups[0].members)) {
      program.push_back(sleeping(1s));
      own.resize(fault == Fault::Abort ? 1 : own.size());
      for (const std::size_t group : own) {
        program.push_back({Step::Type::Abort, group});
      }
      program.push_back(sleeping(upTo(5s)));
      return program;
    }
    if (!calm && below(4) == 0) {  // It is busy on its host, at times until after the aborts.
      program.insert(below(4) == 0 && own.size() == 1 ? program.begin() : program.end(),
                     sleeping(upTo(8s)));
    }
    program.push_back({Step::Type::WaitAll});
    return program;
  }

  std::mt19937_64 random_;
};

}  // namespace checked_nccl::test
