// What follows a fault on the GPU: arm, agree, abort.

#include <gmock/gmock.h>

#include "simulation/chain_author.hpp"
#include "simulation/scenarios.hpp"
#include "simulation/seeds.hpp"

namespace checked_nccl::test {
namespace {

bool wasEnded(const Outcome& outcome) {
  return std::ranges::any_of(outcome.notices, [](const std::string& notice) {
    return notice.find("Ending it") != std::string::npos;
  });
}

TEST(Simulation, NoRankOfAChainReadsWhatAnAbortLeaves) {
  forEachSeed([](std::uint64_t seed) -> std::string {
    if (seed % 4 != 0) {  // These jobs are long.
      return "";
    }
    const ChainAuthor author(seed);
    Outcome outcome = simulate(author.scenario, seed);
    const bool lateRankRaises =
        author.fault == ChainAuthor::Fault::Abort || author.fault == ChainAuthor::Fault::AbortOfAll;
    if (author.calm && (wasEnded(outcome) || outcome.raisers + 1 < author.scenario.hosts.size())) {
      outcome.violations.emplace_back("a rank did not get the exception");
    }
    if (author.calm && !lateRankRaises && outcome.lastRaise > outcome.firstFailure + 3s) {
      outcome.violations.push_back(
          cat("the last exception took ", seconds(outcome.lastRaise - outcome.firstFailure)));
    }
    return outcome.violations.empty()
               ? ""
               : cat("seed ", seed, ", fault ", static_cast<int>(author.fault), ": ",
                     outcome.violations.front());
  });
}

TEST(Simulation, AnArmedRankOutwaitsAFrozenPeerUntilThatWouldHaveBeenEnded) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Outcome outcome =
      simulate({.hosts = {0, 1},
                .groups = {{{0, 1}, true}},
                .programs = {{sum, {Step::Type::WaitAll}}, {{Step::Type::Freeze}}},
                .timeout = 60s,
                .hop = 100us,
                .policy = LaunchPolicy::Gate,
                .armable = {0}},
               1);
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
  EXPECT_EQ(outcome.raisers, 1);
  EXPECT_GE(outcome.lastRaise, outcome.firstFailure + 3s);
}

// Rank 1 answers for the abort of both groups as it leaves. The others have work in only one.
TEST(Simulation, AnAgreementDoesNotWaitForAGroupThatOnlyALeaverHadWorkIn) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step other = onGpu(1, makeCall(Op::AllReduce, {1}));
  const std::vector stays{sum, other, sum, sleeping(500ms), sum};
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    const Outcome outcome = simulate({.hosts = {0, 1, 2},
                                      .groups = {{{0, 1, 2}, true}, {{0, 1, 2}, true}},
                                      .programs = {stays, {sum, other, {Step::Type::Raise}}, stays},
                                      .timeout = 60s,
                                      .longestDelay = 100us,
                                      .policy = LaunchPolicy::Watch,
                                      .lingers = true},
                                     seed);
    ASSERT_THAT(outcome.violations, testing::IsEmpty()) << "seed " << seed;
    ASSERT_EQ(outcome.raisers, 2);
  }
}

TEST(Simulation, AnAgreementThatStopsAtTheFirstGroupLetsARankReadIt) {
  const auto isSpoilt = [](std::uint64_t seed) {
    Scenario scenario = ChainAuthor(seed).scenario;
    scenario.tamper = [](Message& message) {
      if (auto* decision = std::get_if<Decision>(&message)) {
        if (auto* all = std::get_if<Readiness>(&decision->content)) {
          all->agreed = all->ready;
        }
      }
    };
    return std::ranges::any_of(simulate(scenario, seed).violations, [](const std::string& text) {
      return text.ends_with("read what an abort had left");
    });
  };
  std::uint64_t seed = 0;
  while (seed < 300 && !isSpoilt(seed)) {
    ++seed;
  }
  EXPECT_LT(seed, 300);
}

}  // namespace
}  // namespace checked_nccl::test
