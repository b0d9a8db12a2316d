#include "core/checks/replicas/schedule.hpp"

#include <gmock/gmock.h>

#include <functional>

namespace checked_nccl::test::schedule {
namespace {

/// The steps at which two ranks sample the same moment, if the second leaves out the step
/// `skipped`. `calls` gives each step's collectives, and is empty for DDP.
std::vector<int> compared(int skipped, const std::function<std::uint64_t(int)>& calls = {}) {
  std::array<Schedule, 2> ranks;
  std::uint64_t total = 17;
  std::vector<int> steps;
  for (int step = 1; step <= 1000; ++step) {
    total += calls ? calls(step) : 0;
    const auto take = [&](Schedule& rank, bool makes) -> std::optional<SampleStep> {
      if (!calls) {
        rank.notePass();
      } else if (makes) {
        rank.noteCalls(total);
      }
      return makes ? rank.noteStep(0) : std::nullopt;
    };
    const std::optional<SampleStep> first = take(ranks[0], true);
    if (take(ranks[1], step != skipped) == first && first) {
      steps.push_back(step);
    }
  }
  return steps;
}

int firstAfter(const std::vector<int>& steps, int step) {
  const auto found = std::ranges::upper_bound(steps, step);
  return found == steps.end() ? 9999 : *found;
}

TEST(Schedule, DoublesAndThenTakesOneStepInAHundred) {
  EXPECT_THAT(compared(0), testing::ElementsAre(1, 2, 4, 8, 16, 32, 64, 100, 200, 300, 400, 500,
                                                600, 700, 800, 900, 1000));
}

TEST(Schedule, RanksMeetWithinAHundredStepsOfAnyThatOneLeavesOut) {
  const std::vector<std::function<std::uint64_t(int)>> jobs = {
      {},
      [](int) { return 1; },
      [](int) { return 40; },
      [](int step) { return step % 10 == 0 ? 41 : 40; }};
  for (std::size_t job = 0; job < jobs.size(); ++job) {
    for (int skipped = 1; skipped < 900; ++skipped) {
      const std::vector<int> steps = compared(skipped, jobs[job]);
      ASSERT_LE(firstAfter(steps, skipped), skipped + 100) << "job " << job << ", " << skipped;
      ASSERT_LE(steps.size(), 30U);
    }
  }
}

TEST(Schedule, StepsWithUnevenNumbersOfCallsAreNotSampledMuchMoreOften) {
  const std::vector<int> steps = compared(0, [](int step) { return step % 2 == 0 ? 1 : 200; });
  EXPECT_LE(steps.size(), 60U);
  for (int step = 0; step < 900; ++step) {
    ASSERT_LE(firstAfter(steps, step), step + 100);
  }
}

TEST(Schedule, StepsWithNoProgressAreCountedOnlyUntilThereIsSome) {
  std::array<Schedule, 2> ranks;
  for (std::uint64_t step = 1; step <= 2; ++step) {
    EXPECT_EQ(ranks[0].noteStep(0), (SampleStep{0, step}));
  }
  for (Schedule& rank : ranks) {
    rank.notePass();
    EXPECT_EQ(rank.noteStep(0), SampleStep{1});
    EXPECT_EQ(rank.noteStep(1), std::nullopt);  // Another optimizer's share of the same step.
  }
}

}  // namespace
}  // namespace checked_nccl::test::schedule
