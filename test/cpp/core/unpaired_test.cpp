#include <gtest/gtest.h>

#include "calls.hpp"
#include "core/matching/p2p_matcher.hpp"

namespace checked_nccl::test {
namespace {

Call recvFrom(Rank sender, int tag = 0) { return makeCall(Op::Recv, {1}, 1, sender, tag); }

OpenP2p offerFrom(Rank sender, Seq number, int tag = 0) {
  return {number, sender, shared(makeCall(Op::Send, {1}, 1, 0, tag))};
}

TEST(Unpaired, AnOfferTakesTheOldestRecvThatNamesItsSenderAndThenAnyOther) {
  Unpaired unpaired;
  unpaired.addRecv(recvFrom(kAnyRank), 0);
  unpaired.addRecv(recvFrom(1, 7), 1);
  for (const Seq number : {Seq{2}, Seq{3}, Seq{4}}) {
    unpaired.addRecv(recvFrom(1), number);
  }
  unpaired.dropRecv(recvFrom(1), 3);
  for (const Seq expected : {Seq{2}, Seq{4}, Seq{0}}) {
    EXPECT_EQ(unpaired.takeRecv(offerFrom(1, 0)), expected);
  }
  EXPECT_FALSE(unpaired.takeRecv(offerFrom(1, 0)));
  EXPECT_FALSE(unpaired.takeRecv(offerFrom(2, 0, 7)));
}

TEST(Unpaired, AnOfferIsTakenOnceWhicheverWayItIsAskedFor) {
  Unpaired unpaired;
  unpaired.addOffer(offerFrom(2, 10));
  unpaired.addOffer(offerFrom(1, 11));
  unpaired.addOffer(offerFrom(2, 12));
  EXPECT_FALSE(unpaired.takeOffer(recvFrom(kAnyRank, 7)));
  EXPECT_EQ(unpaired.takeOffer(recvFrom(kAnyRank)).value().number, 10U);
  EXPECT_EQ(unpaired.takeOffer(recvFrom(2)).value().number, 12U);
  EXPECT_EQ(unpaired.takeOffer(recvFrom(1)).value().number, 11U);
  EXPECT_FALSE(unpaired.takeOffer(recvFrom(kAnyRank)));
  EXPECT_TRUE(unpaired.offers().empty());
}

}  // namespace
}  // namespace checked_nccl::test
