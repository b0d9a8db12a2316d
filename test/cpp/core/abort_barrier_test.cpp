#include "core/failure/abort_barrier.hpp"

#include <gtest/gtest.h>

#include "core/base/timing.hpp"
#include "core/lone_environment.hpp"
#include "core/matching/lane.hpp"

namespace checked_nccl::test {
namespace {

/// Rank 0 of two, each on a host of its own, with work of one lane on its GPU and ready to abort.
class AbortBarrierTest : public testing::Test, private LoneEnvironment {
 protected:
  static constexpr Id kLane = 1;
  static constexpr Time kDeadline = std::chrono::hours(1);
  static constexpr Time kLater = 2 * kFinalStatusLimit;

  AbortBarrierTest() {
    peers_.meet(1);
    addWork(kLane);
  }

  void addWork(Id id) {
    barrier_.noteWork(id);
    barrier_.markReady(Lane(*this, {.id = id, .members = {0, 1}}, peers_, *this), kDeadline);
  }

  void peerIsReady(Id id, bool beyond) {
    barrier_.receive(Answer{{Topic::Kind::Abort, id, beyond ? 1U : 0U}, {}, 1});
  }
  void peerLeaves(const Status& last) { peers_.noteGone(1, {{}, std::make_shared<Status>(last)}); }

  bool holdsAt(Time now) {
    barrier_.tick(now);
    return barrier_.heldUntil() == kDeadline;
  }

  bool holdsAborts() const { return barrier_.holdsAborts(); }

 private:
  Peers peers_{*this, 0};
  AbortBarrier barrier_{peers_};
};

TEST_F(AbortBarrierTest, WaitsForAPeerThatHasLeftItsGroupsWhileItsGpuJoinsTwoLanes) {
  peerIsReady(kLane, false);
  peerLeaves({.holdsAborts = true});
  EXPECT_TRUE(holdsAt(kLater));
  peerIsReady(kLane, true);
  EXPECT_FALSE(holdsAt(kLater));
}

TEST_F(AbortBarrierTest, WaitsOnlyBrieflyForAPeerWhoseProcessIsEnding) {
  peerLeaves({.exiting = true, .holdsAborts = true});
  EXPECT_TRUE(holdsAt(kFinalStatusLimit));
  EXPECT_FALSE(holdsAt(kLater));
}

TEST_F(AbortBarrierTest, DoesNotWaitForAPeerThatHasLeftAndCanPassNothingOn) {
  EXPECT_TRUE(holdsAt({}));
  peerLeaves({});
  EXPECT_FALSE(holdsAt({}));
}

TEST_F(AbortBarrierTest, ThisRankHoldsAbortsWhileTwoOfItsLanesHaveWork) {
  constexpr Id kOther = 2;
  EXPECT_FALSE(holdsAborts());
  addWork(kOther);
  EXPECT_TRUE(holdsAborts());

  peerIsReady(kLane, false);
  peerIsReady(kLane, true);
  peerIsReady(kOther, false);
  EXPECT_TRUE(holdsAt({}));
  peerIsReady(kOther, true);
  EXPECT_FALSE(holdsAt({}));
  EXPECT_FALSE(holdsAborts());
}

}  // namespace
}  // namespace checked_nccl::test
