#pragma once

#include <random>

#include "simulation/simulator.hpp"

namespace checked_nccl::test {

enum class Fault : std::uint8_t {
  Shape,
  Buffer,
  Exit,
  Raise,
  Die,
  Freeze,
  Partition,
  Cycle,
  Value,
  Refusal,
  Members
};
inline constexpr std::size_t kFaultCount = static_cast<std::size_t>(Fault::Members) + 1;

struct Planted {
  Fault fault;
  Rank culprit;
};

/// Writes one global order of calls and gives each rank its part, which makes a correct program.
/// Then it plants the faults, each on a rank of its own.
class Author {
 public:
  Author(std::uint64_t seed, const std::vector<Fault>& faults);

  Scenario scenario;
  std::vector<Planted> planted;

 private:
  std::size_t below(std::size_t bound) { return random_() % bound; }
  Rank anyOf(const Ranks& ranks) { return ranks[below(ranks.size())]; }
  void add(Rank rank, Step step);
  void addAll(const Ranks& ranks, const Step& step);
  Step callStep(std::size_t group, Call call, bool blocking) const;
  void collective(std::size_t group, bool mayBlock, Step::Type type = Step::Type::Call);
  void faultyCollective(Fault fault, Rank culprit);
  void message(std::size_t group, Rank from, Rank to, std::int64_t room);
  void newGroup(Ranks members, Rank odd = kAnyRank, const Ranks& oddMembers = {});
  void writeSteps();
  void rehearse();
  void plant(Fault fault, Rank culprit, Rank partner);

  std::mt19937_64 random_;
  Ranks all_;
  bool correct_;
  std::size_t gpuShare_;  ///< In halves of the groups.
  int line_ = 1;
};

}  // namespace checked_nccl::test
