#include "simulation/scale.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/base/ranks.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

TEST(Scale, AgreementDeepensWithTheLogarithmOfTheHostsAndNoRankSendsMore) {
  const auto hops = [](Rank hosts) {
    const Outcome outcome = simulateAgreement(largeJob(hosts, 1, 1));
    EXPECT_LE(outcome.mostVoteMessages, kFanOut + 1);
    EXPECT_LE(outcome.mostPeers, kFanOut + 1);
    return outcome.lastLaunch / kHop;
  };
  EXPECT_EQ(hops(73) - hops(9), 2);
  EXPECT_EQ(hops(585) - hops(73), 2);
}

TEST(Scale, TheStatusOfAThousandRanksComesInTwoSecondsAndFitsOneScreen) {
  Scenario scenario = largeJob(1024, 2);
  scenario.timeout = 5s;
  scenario.programs[517].back() = {.type = Step::Type::Sleep, .duration = 5s};
  scenario.programs[33].back() = {Step::Type::Freeze};  // It would pass the question on.
  for (std::size_t rank = 900; rank < 940; ++rank) {
    scenario.programs[rank].back().call =
        shared(makeCall(Op::AllReduce, {4}, static_cast<int>(rank)));
  }
  scenario.questions = {{0, 2s}};
  const Outcome outcome = simulate(scenario, 1);
  ASSERT_EQ(outcome.answers.size(), 1);
  EXPECT_LE(outcome.answers[0].first, 1500ms);
  const auto answer = nlohmann::json::parse(outcome.answers[0].second);
  EXPECT_EQ(answer["held_up_by"].get<Ranks>(), (Ranks{33, 517}));
  EXPECT_EQ(answer["silent"].get<Ranks>(), Ranks{33});
  const std::string text = answer["text"];
  EXPECT_LT(std::ranges::count(text, '\n'), 20) << text;
  EXPECT_THAT(text,
              HasSubstr("ranks 0-32,34-516,518-899,940-1023   wait for ranks 33,517 in call 2"));
  EXPECT_THAT(text, HasSubstr("ranks 903-939 at 37 other places"));
}

struct StuckState {
  const char* name;
  Rank culprit;
  Step step;
  const char* errorReport;
};

class ScaleFault : public testing::TestWithParam<StuckState> {};

// Rank 0 is the root of the tree and the coordinator. Rank 17 is a relay of its questions.
INSTANTIATE_TEST_SUITE_P(
    Faults, ScaleFault,
    testing::Values(StuckState{"shape", 417, otherShape(), "rank 417 differs in shape"},
                    StuckState{"exit", 417, {Step::Type::Exit}, "rank 417 left without"},
                    StuckState{"deathOfRoot", 0, {Step::Type::Die}, "rank 0 died"},
                    StuckState{"deathOfRelay", 17, {Step::Type::Die}, "rank 17 died"}),
    [](const auto& info) { return info.param.name; });

TEST_P(ScaleFault, IsDiagnosedInTwoSecondsOverFewConnectionsAndFitsOneScreen) {
  constexpr Rank kSize = 512;
  const StuckState& planted = GetParam();
  const Outcome outcome = simulateFault(kSize, planted.culprit, planted.step);
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
  EXPECT_GE(outcome.raisers, kSize - 1);
  EXPECT_LE(outcome.lastRaise, 2s);
  EXPECT_LE(outcome.mostPeers, kSize / 3);
  ASSERT_EQ(outcome.reports.size(), 1);
  const std::string& text = outcome.reports.begin()->second->text;
  EXPECT_THAT(text, HasSubstr(planted.errorReport));
  EXPECT_LE(std::ranges::count(text, '\n'), 24);
}

}  // namespace
}  // namespace checked_nccl::test
