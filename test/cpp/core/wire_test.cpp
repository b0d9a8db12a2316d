#include "core/protocol/wire.hpp"

#include <gtest/gtest.h>

#include "calls.hpp"

namespace checked_nccl::test {
namespace {

TEST(Wire, RejectsWhatIsNotAMessage) {
  const std::string offer = encode(Offer{1, 2, shared(makeCall(Op::Send, {4}))});
  ASSERT_TRUE(decode(offer));
  for (const std::string& bytes :
       {std::string(), std::string(1, '\0'), std::string("\x7f[]"), offer.substr(0, 17) + "null",
        offer.substr(0, offer.size() - 1), "\1" + std::string(100000, '[')}) {
    EXPECT_FALSE(decode(bytes));
  }
}

}  // namespace
}  // namespace checked_nccl::test
