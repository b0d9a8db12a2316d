// Warnings about calls, which are written while the job goes on.

#include <gmock/gmock.h>

#include "simulation/scenarios.hpp"

namespace checked_nccl::test::warnings {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

Step sumAt(int line) { return {.call = shared(makeCall(Op::AllReduce, {4}, line))}; }

Step gather(bool sharesSlots) {
  Call call = makeCall(Op::AllGather, {4});
  call.form.sharedSlots = sharesSlots ? std::optional(SlotPair{0, 1}) : std::nullopt;
  return {.call = shared(call)};
}

/// Three ranks begin as `opening` says. They then leave, or go on for longer than calls are kept.
void expectOneWarning(const std::function<std::vector<Step>(Rank)>& opening,
                      const testing::Matcher<std::string>& headline) {
  for (const std::size_t later : {0, 20, 200}) {
    for (const Time stay : {0s, 5s}) {
      Scenario scenario = largeJob(3, 0);
      scenario.hop = 1us;
      scenario.untilRaised = false;
      scenario.throughWire = true;
      for (Rank rank = 0; rank < 3; ++rank) {
        auto& program = scenario.programs[static_cast<std::size_t>(rank)];
        program = opening(rank);
        program.insert(program.end(), later, sumAt(1));
        program.push_back(sleeping(stay));
      }
      EXPECT_THAT(simulate(scenario, 1).warnings, ElementsAre(headline))
          << later << " calls later, staying for " << seconds(stay);
    }
  }
}

TEST(Warnings, SharedSlotsAreBlamedOnTheRightRanksHoweverFarTheJobHasGoneOn) {
  for (const Ranks& sharers : {Ranks{0, 1, 2}, Ranks{0, 2}, Ranks{1}}) {
    expectOneWarning([&](Rank rank) { return std::vector(2, gather(contains(sharers, rank))); },
                     EndsWith("share memory on " + rankList(sharers)));
  }
}

TEST(Warnings, AnotherLineIsBlamedOnTheRightRankHoweverFarTheJobHasGoneOn) {
  expectOneWarning(
      [](Rank rank) {
        const Step apart = sumAt(rank == 1 ? 2 : 1);
        return std::vector{sumAt(1), sumAt(2), apart, apart};
      },
      testing::AllOf(HasSubstr("callsite warning at call 3 "), HasSubstr("rank 1")));
}

TEST(Warnings, ACallThatHasHadOneCanStillTimeOut) {
  Scenario scenario = largeJob(2, 0);
  scenario.untilRaised = false;
  Step begun = gather(false);
  begun.blocking = false;
  scenario.programs = {{sleeping(1s), gather(true)},
                       {begun, sleeping(100ms), {Step::Type::Freeze}}};
  const Outcome outcome = simulate(scenario, 1);
  EXPECT_THAT(outcome.warnings, ElementsAre(EndsWith("share memory on rank 0")));
  ASSERT_EQ(outcome.reports.size(), 1);
  EXPECT_THAT(outcome.reports.begin()->second->text, HasSubstr("frozen"));
}

TEST(Warnings, ADroppedSendGetsOneWhetherOrNotTheFirstRankIsThere) {
  for (const bool there : {true, false}) {
    Scenario scenario = dropping();
    scenario.programs[0] = {there ? sleeping(5s) : Step{Step::Type::Freeze}};
    const Outcome outcome = simulate(scenario, 1);
    EXPECT_THAT(outcome.warnings, ElementsAre(HasSubstr("rank 1 dropped the handle")));
    EXPECT_THAT(outcome.reports, IsEmpty());
  }
}

}  // namespace
}  // namespace checked_nccl::test::warnings
