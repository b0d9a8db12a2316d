// Generated programs, correct and with one fault each, on the simulator.
//
// SIMULATION_SEEDS sets how many are run, and SIMULATION_FIRST where they start. SIMULATION_CORPUS
// names a folder in which to leave sample messages for the fuzzer.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "calls.hpp"
#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "simulation/simulator.hpp"
#include "transport/packets.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

enum class Fault : std::uint8_t {
  None,
  Shape,
  TransferMismatch,
  Exit,
  Raise,
  Die,
  Freeze,
  Partition,
  Cycle,
  Value
};
constexpr std::uint64_t kFaultCount = 10;

/// Writes one global order of calls and gives each rank its part, which makes a correct program.
class Author {
 public:
  Author(std::uint64_t seed, Fault fault) : random_(seed), fault_(fault) {
    const std::size_t size = 3 + below(below(50) == 0 ? below(8) == 0 ? 90 : 22 : 4);
    const std::size_t hosts = fault == Fault::Partition ? 2 + below(size - 1) : 1 + below(size);
    Ranks all(size);
    std::iota(all.begin(), all.end(), 0);
    for (std::size_t rank = 0; rank < size; ++rank) {
      scenario.hosts.push_back(rank % hosts);
    }
    scenario.groups = {all, all};
    for (std::size_t count = below(3); count > 0; --count) {
      std::ranges::shuffle(all, random_);
      scenario.groups.emplace_back(all.begin(), all.begin() + static_cast<long>(1 + below(size)));
    }
    scenario.programs.resize(size);
    scenario.timeout = 6s;
    scenario.longestDelay = std::array<Time, 3>{100us, 5ms, 60ms}.at(below(3));
    scenario.throughWire = below(20) == 0;
    scenario.aborts = fault == Fault::Shape && below(2) == 0;
    culprit = all[0];
    partner = all[1];

    writeSteps();
    plant();
    writeSteps();
    for (const Rank rank : all) {
      add(rank, {Step::Type::WaitAll});
    }
    collective(0, true);
    if (fault == Fault::None) {  // Some calls are left for the exit to finish.
      writeSteps();
    }
  }

  Scenario scenario;
  Rank culprit = 0;
  Rank partner = 0;

 private:
  std::size_t below(std::size_t bound) { return random_() % bound; }
  Rank anyOf(const Ranks& ranks) { return ranks[below(ranks.size())]; }
  void add(Rank rank, Step step) {
    scenario.programs[static_cast<std::size_t>(rank)].push_back(std::move(step));
  }
  void add(Rank rank, std::size_t group, Call call, bool blocking) {
    add(rank, {Step::Type::Call, group, shared(std::move(call)), blocking});
  }

  void collective(std::size_t group, bool mayBlock, Rank odd = kAnyRank) {
    const auto size = static_cast<std::int64_t>(1 + below(3));
    const int line = ++line_;
    const bool values = odd != kAnyRank && fault_ == Fault::Value;
    const std::size_t audit = values ? 0 : below(16);  // Mostly none; at times on some ranks only.
    for (const Rank rank : scenario.groups[group]) {
      Call call = makeCall(Op::AllReduce, {rank == odd && !values ? 9 : size}, line);
      if (audit < 3 || (audit == 3 && below(2) == 0)) {
        call.valueCheck = 0;
      }
      add(rank, {.group = group,
                 .call = shared(std::move(call)),
                 .blocking = mayBlock && (fault_ != Fault::None || below(2) == 0),
                 .touched = values && rank == odd});
    }
  }

  void message(std::size_t group, Rank from, Rank to, std::int64_t room) {
    const int tag = ++line_;
    add(from, group, makeCall(Op::Send, {4}, tag, to, tag), below(2) == 0);
    const bool anySource = fault_ == Fault::None && below(3) == 0;
    add(to, group, makeCall(Op::Recv, {room}, tag, anySource ? kAnyRank : from, tag), true);
  }

  void writeSteps() {
    for (std::size_t count = below(8); count > 0; --count) {
      const std::size_t group = below(scenario.groups.size());
      const Rank one = anyOf(scenario.groups[group]);
      const Rank other = anyOf(scenario.groups[group]);
      const std::size_t choice = below(40);
      if (choice == 0) {  // More than a board holds.
        for (std::size_t burst = 3 * Board::kWindow; burst > 0; --burst) {
          collective(group, false);
        }
      } else if (choice < 6) {  // A slow rank is not a faulty one.
        const std::size_t most = fault_ == Fault::None ? 700 : 100;
        add(one, {.type = Step::Type::Sleep, .duration = std::chrono::milliseconds(below(most))});
      } else if (choice < 10) {
        add(one, {Step::Type::WaitAll});
      } else if (choice < 20 && one != other) {
        message(group, one, other, 4);
      } else {
        collective(group, below(3) != 0);
      }
    }
  }

  void plant() {
    switch (fault_) {
      case Fault::None:
        return;
      case Fault::Shape:
      case Fault::Value:
        return collective(1, true, culprit);
      case Fault::TransferMismatch:
        return message(0, culprit, partner, 5);
      case Fault::Exit:
        return add(culprit, {Step::Type::Exit});
      case Fault::Raise:
        return add(culprit, {Step::Type::Raise});
      case Fault::Die:
        return add(culprit, {Step::Type::Die});
      case Fault::Freeze:
        return add(culprit, {Step::Type::Freeze});
      case Fault::Partition:
        return add(culprit, {Step::Type::CutOffHost});
      case Fault::Cycle:
        break;
    }
    const bool collectives = below(2) == 0;
    for (const Rank rank : scenario.groups[0]) {
      if (collectives) {
        for (const std::size_t group : {rank == culprit ? 1U : 0U, rank == culprit ? 0U : 1U}) {
          add(rank, group, makeCall(Op::AllReduce, {1}), true);
        }
      } else if (rank == culprit || rank == partner) {
        add(rank, 0, makeCall(Op::Recv, {1}, 1, culprit + partner - rank), true);
      }
    }
  }

  std::mt19937_64 random_;
  Fault fault_;
  int line_ = 1;
};

bool rightVerdict(Fault fault, const Author& author, const Report& report) {
  const auto json = nlohmann::json::parse(report.json);
  const auto is = [&](const char* kind, const Ranks& suspects) {
    return json["kind"] == kind && json["suspects"] == suspects;
  };
  switch (fault) {
    case Fault::None:
      return false;
    case Fault::Shape:
      return is("mismatch", {author.culprit});
    case Fault::Value:
      return is("bad_value", {author.culprit});
    case Fault::TransferMismatch:
      return is("mismatch", {});
    case Fault::Exit:
      return is("skipped", {author.culprit});
    case Fault::Raise:
    case Fault::Die:
      return is("rank_lost", {author.culprit});
    case Fault::Freeze:
      return is("timeout", {author.culprit});
    case Fault::Cycle:
      return is("deadlock", {});
    case Fault::Partition:
      break;
  }
  // Each side blames ranks of the other, and none of its own.
  std::set<bool> sides;
  for (const std::size_t suspect : json["suspects"]) {
    const auto& hosts = author.scenario.hosts;
    sides.insert(hosts[suspect] == hosts[static_cast<std::size_t>(author.culprit)]);
  }
  return json["kind"] == "timeout" && sides.size() == 1;
}

std::uint64_t setting(const char* name, std::uint64_t fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoull(value) : fallback;
}

/// What went wrong with the program of this seed, or nothing.
std::string violationOf(std::uint64_t seed) {
  // Half of the programs are correct.
  const auto fault = static_cast<Fault>(seed % 2 == 0 ? 0 : 1 + seed / 2 % (kFaultCount - 1));
  const Author author(seed, fault);
  Outcome outcome = simulate(author.scenario, seed);
  if (fault != Fault::None && outcome.reports.empty()) {
    outcome.violations.emplace_back("the fault was not reported");
  }
  for (const auto& [id, report] : outcome.reports) {
    if (!rightVerdict(fault, author, *report)) {
      outcome.violations.push_back("a wrong report:\n" + report->text);
    }
  }
  return outcome.violations.empty()
             ? ""
             : cat("seed ", seed, ", fault ", static_cast<int>(fault), " on rank ", author.culprit,
                   ": ", outcome.violations.front());
}

TEST(Simulation, EveryProgramEndsWithTheRightVerdictOrNone) {
  const std::uint64_t first = setting("SIMULATION_FIRST", 0);
  const std::uint64_t end = first + setting("SIMULATION_SEEDS", 3000);
  int failures = 0;
  for (std::uint64_t seed = first; seed < end && failures < 5; ++seed) {
    if (const std::string violation = violationOf(seed); !violation.empty()) {
      ++failures;
      ADD_FAILURE() << violation;
    }
  }
}

// In these programs, the chain of waits changes just as a call times out.
TEST(Simulation, ATimeoutDoesNotBlameARankThatIsHeldUpItself) {
  for (const std::uint64_t seed : {81965U, 584707U, 851879U, 889429U}) {
    EXPECT_EQ(violationOf(seed), "");
  }
}

/// More ranks than one tells itself, which all outlast the news.
Scenario connecting(const Ranks& connectors) {
  using namespace std::chrono_literals;
  constexpr std::size_t kRanks = 70;
  Scenario scenario{.hosts = std::vector<std::uint64_t>(kRanks),
                    .groups = {Ranks(kRanks)},
                    .programs = {kRanks, {{.type = Step::Type::Sleep, .duration = 2s}}},
                    .timeout = 60s,
                    .longestDelay = 60ms,
                    .connectors = connectors};
  std::iota(scenario.groups[0].begin(), scenario.groups[0].end(), 0);
  return scenario;
}

TEST(Simulation, EveryMemberIsToldOnceToConnectWhoeverAsks) {
  for (const Ranks& connectors : {Ranks{0}, {5}, {0, 5, 69}}) {
    const Scenario scenario = connecting(connectors);
    Ranks connected = simulate(scenario, 1).connected;
    std::ranges::sort(connected);
    EXPECT_EQ(connected, scenario.groups[0]);
  }
}

TEST(Simulation, EveryKindOfMessageSurvivesTheWire) {
  const char* corpus = std::getenv("SIMULATION_CORPUS");
  std::map<std::size_t, int> seen;
  const auto check = [&](const Message& message) {
    const std::string bytes = encode(message);
    const std::optional<Message> decoded = decode(bytes);
    ASSERT_TRUE(decoded);
    EXPECT_EQ(encode(*decoded), bytes);
    if (const int count = ++seen[message.index()]; corpus != nullptr && count % 50 == 1) {
      std::ofstream(cat(corpus, "/", message.index(), "-", count)) << packet(bytes);
    }
  };
  for (std::uint64_t seed = 0; seed < 4 * kFaultCount; ++seed) {
    simulate(Author(seed, static_cast<Fault>(seed % kFaultCount)).scenario, seed, check);
  }
  simulate(connecting({5}), 0, check);
  EXPECT_EQ(seen.size(), std::variant_size_v<Message>);
}

}  // namespace
}  // namespace checked_nccl::test
