#include <gtest/gtest.h>

#include "calls.hpp"
#include "core/matching/recording.hpp"

namespace checked_nccl::test::wait_log {
namespace {

using namespace std::chrono_literals;

CallPtr sumAt(int line) { return shared(makeCall(Op::AllReduce, {4}, line)); }
long wholeSeconds(Time time) { return std::chrono::round<std::chrono::seconds>(time).count(); }

TEST(WaitLog, CallsThatWaitedTogetherCountOnceAndTheLongestSiteComesFirst) {
  WaitLog log(0s);
  log.note(sumAt(1), 1s, 3s);
  log.note(sumAt(2), 2s, 3s);
  log.note(sumAt(3), 4s, 9s);
  log.note(sumAt(4), 10s, 10s + 100us);
  const Waiting waiting = log.whole();
  EXPECT_EQ(wholeSeconds(waiting.total), 7);
  ASSERT_EQ(waiting.sites.size(), 2);
  EXPECT_EQ(waiting.sites[0].place, "train.py:3");
  EXPECT_EQ(wholeSeconds(waiting.sites[0].time), 5);
}

TEST(WaitLog, ARankThatIsAsLateAtEveryBucketCountsOnceForEachStep) {
  Call bucket = makeCall(Op::AllReduce, {4});
  bucket.purpose.gradients = 1;
  WaitLog log(0s);
  for (int call = 0; call < 12; ++call) {
    log.note({shared(bucket), static_cast<std::uint64_t>(1 + call / 4)}, call * 2s, call * 2s + 1s);
  }
  EXPECT_EQ(wholeSeconds(log.whole().total), 3);
}

TEST(WaitLog, RecentWaitsAreThoseOfTheLastTwoToFourMinutes) {
  WaitLog log(1h);
  log.note(sumAt(1), 1h, 1h + 10s);
  log.note(sumAt(2), 1h + 130s, 1h + 135s);
  EXPECT_EQ(wholeSeconds(log.recent(1h + 200s).total), 15);
  EXPECT_EQ(wholeSeconds(log.recent(1h + 250s).total), 5);
  EXPECT_EQ(log.recent(1h + 250s).span, 130s);
  EXPECT_EQ(log.recent(1h + 400s).total, 0s);
  EXPECT_EQ(wholeSeconds(log.whole().total), 15);
}

}  // namespace
}  // namespace checked_nccl::test::wait_log
