#pragma once

#include <random>

#include "simulation/simulator.hpp"

namespace checked_nccl::test {

/// Writes a job under `predict` that repeats a step, with interludes that all ranks make and with
/// ranks that are late enough for a gate to launch unagreed. Near its end some ranks may make
/// another call than the rest, and one may die at any moment.
class RoutineAuthor {
 public:
  explicit RoutineAuthor(std::uint64_t seed);

  Scenario scenario;
  Ranks departers;
  std::optional<Rank> dying;

 private:
  /// One call of all members, or one message.
  struct Item {
    Op op = Op::AllReduce;
    std::size_t group = 0;
    std::int64_t size = 1;
    Rank from = 0;
    Rank to = 0;
    bool blocking = true;
  };

  std::size_t below(std::size_t bound) { return random_() % bound; }
  Rank anyRank() { return static_cast<Rank>(below(scenario.hosts.size())); }
  std::vector<Step>& programOf(Rank rank) {
    return scenario.programs[static_cast<std::size_t>(rank)];
  }
  Item anyItem();
  Call callOf(const Item& item, Rank rank);
  void add(const Item& item, Rank rank, Call call);
  void write(const Item& item);
  void writeUnchecked(const Item& item);
  void writeDependent(Item item);
  void writeDeparture(const Item& item);
  void delay(Rank rank);

  std::mt19937_64 random_;
};

}  // namespace checked_nccl::test
