#include <gtest/gtest.h>

#include <map>

#include "core/base/containers.hpp"

namespace checked_nccl::test {
namespace {

TEST(BoundedCache, KeepsEveryValueUntilItsWeightIsReachedAndThenBeginsAnew) {
  BoundedCache<std::map<int, int>, 4> cache;
  cache.add(1, 10, 3);
  EXPECT_EQ(cache.get(2, [] { return 20; }), 20);
  EXPECT_EQ(cache.get(1, [] { return 11; }), 10);
  cache.add(3, 30);
  EXPECT_EQ(cache.find(1), nullptr);
  EXPECT_EQ(cache.find(2), nullptr);
  cache.add(4, 40);
  EXPECT_EQ(cache.get(3, [] { return 31; }), 30);
}

}  // namespace
}  // namespace checked_nccl::test
