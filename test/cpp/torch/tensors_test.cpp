// What the checker reads from tensors: their descriptions and their sketches.

#include <gmock/gmock.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "c10d/checks/tensor_summary.hpp"
#include "c10d/describe/describer.hpp"
#include "do_nothing.hpp"

namespace checked_nccl::test {
namespace {

TEST(TensorSketch, AtenAgreesWithTheFusedPass) {
  at::manual_seed(1);
  for (const at::ScalarType type :
       {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kByte, at::kChar, at::kShort,
        at::kInt, at::kLong, at::kBool, at::kComplexDouble}) {
    for (const std::int64_t count : {0, 1, 64, 1000, 600'001}) {
      SCOPED_TRACE(testing::Message() << type << " " << count);
      const at::Tensor scales = at::pow(10, at::randint(-7, 3, {count + 3}));
      const at::Tensor tensor = (at::randn({count + 3}) * scales).to(type);
      const Span span{tensor, 3, count, 5};
      for (const std::size_t word : {4U, 8U}) {
        EXPECT_EQ(sketchWords(span, word, true).words, sketchWords(span, word).words);
      }
      if (!elementOf(type)) {
        continue;
      }
      const Sketch fused = sketchValues(span, true);
      const Sketch portable = sketchValues(span, true, true);
      EXPECT_EQ(fused.words, portable.words);
      EXPECT_EQ(fused.rows, portable.rows);
      for (std::size_t column = 0; column < kColumns; ++column) {
        EXPECT_NEAR(fused.sums.at(column), portable.sums.at(column),
                    1e-10 * std::sqrt(fused.squares[column]));
        EXPECT_NEAR(fused.squares[column], portable.squares[column], 1e-10 * fused.squares[column]);
      }
    }
  }
}

TEST(TensorSketch, EveryHalfIsReadRight) {
  const at::Tensor all = at::arange(-32768, 32768, at::kShort).view(at::kHalf);
  for (std::int64_t begin = 0; begin < all.numel(); begin += kColumns) {
    const Span span{all, begin, kColumns, 0};
    ASSERT_THAT(
        sketchValues(span, false).sums,
        testing::Pointwise(testing::NanSensitiveDoubleEq(), sketchValues(span, false, true).sums));
  }
}

TEST(TensorSketch, NonFiniteValuesAreCountedAcrossTensors) {
  const at::Tensor clean = at::ones({10});
  const at::Tensor spoilt = at::ones({600'000});
  spoilt[599'990] = INFINITY;
  spoilt.narrow(0, 599'995, 2).fill_(NAN);
  NonFinite nonFinite;
  countNonFinite({clean, 0, 10, 0}, nonFinite);
  countNonFinite({spoilt, 0, 600'000, 0}, nonFinite);
  EXPECT_THAT(nonFinite, testing::FieldsAre(2, 1, 600'000, 600'010));
}

TEST(NcclRules, UnevenListsAreComparedRankByRank) {
  const TensorLists list = {{at::ones({2}), at::ones({5})}};
  const TensorLists other = {{at::ones({2}), at::ones({4})}};
  const auto calls = [&](std::size_t index, const TensorLists& lists) {
    const at::Tensor& own = lists[0][index];
    const auto describe = [&](const Operands& operands) {
      return describeForNccl(operands, BackendRules::OldNccl, {0, 1}, index);
    };
    return std::pair(describe({.op = Op::AllGather, .inputs = own, .outputLists = lists}),
                     describe({.op = Op::ReduceScatter, .outputs = own, .inputLists = lists}));
  };
  EXPECT_EQ(difference(calls(0, list).first, calls(1, list).first), Field::None);
  EXPECT_EQ(difference(calls(0, list).second, calls(1, list).second), Field::None);
  EXPECT_EQ(difference(calls(0, list).first, calls(1, other).first), Field::Shape);
  EXPECT_EQ(difference(calls(0, list).second, calls(1, other).second), Field::Shape);
}

TEST(CallCache, ACallIsReusedOnlyForTheSameArgumentsAndCaller) {
  CallCache cache;
  std::set<const Call*> seen;
  std::vector<CallPtr> kept;
  const auto fresh = [&](const Operands& operands, const Caller& caller = {}) {
    kept.push_back(cache.find(operands, caller, [] { return Call{}; }));
    return seen.insert(kept.back().get()).second;
  };
  const at::Tensor square = at::ones({2, 2});
  const c10d::ReduceOp most = c10d::ReduceOp::MAX;
  const std::vector<std::int64_t> splits = {1, 1};
  EXPECT_TRUE(fresh({Op::AllReduce, square}));
  EXPECT_FALSE(fresh({Op::AllReduce, at::zeros({2, 2})}));
  for (const at::Tensor& other :
       {square.t(), square.view(-1), square.to(at::kInt), square.to_sparse(), square.to_sparse()}) {
    EXPECT_TRUE(fresh({Op::AllReduce, other}));
  }
  EXPECT_TRUE(fresh({Op::Broadcast, square}));
  EXPECT_TRUE(fresh({.op = Op::AllReduce, .inputs = square, .reduction = &most}));
  EXPECT_TRUE(fresh({.op = Op::AllReduce, .inputs = square, .peer = 0}));
  EXPECT_TRUE(fresh({.op = Op::AllReduce, .inputs = square, .tag = 1}));
  EXPECT_TRUE(fresh({.op = Op::AllReduce, .inputs = square, .inputSplits = splits}));
  EXPECT_TRUE(fresh({.op = Op::AllReduce, .inputs = square, .outputSplits = splits}));
  EXPECT_TRUE(fresh({Op::AllReduce, {square, square, square.t()}}));
  EXPECT_TRUE(fresh({Op::AllReduce, {square, square.t(), square.t()}}));
  EXPECT_TRUE(fresh({Op::AllReduce, square}, {.site = makeSite({})}));
  EXPECT_TRUE(fresh({Op::AllReduce, square}, {.context = std::make_shared<Context>()}));
  const auto bucket = std::make_shared<const Purpose>(Purpose{"bucket 1"});
  EXPECT_TRUE(fresh({Op::AllReduce, square}, {.purpose = bucket, .step = 1}));
  EXPECT_FALSE(fresh({Op::AllReduce, square}, {.purpose = bucket, .step = 2}));
  for (const bool again : {false, true}) {  // As many as a large model under FSDP makes.
    for (std::int64_t size = 10; size < 500; ++size) {
      EXPECT_NE(fresh({Op::AllReduce, at::ones({size})}), again);
    }
  }
}

TEST(FastPath, AllocatesNothing) {
  Tensors tensors = {at::ones({4})};
  for (const LaunchPolicy policy :
       {LaunchPolicy::Defer, LaunchPolicy::Gate, LaunchPolicy::Watch, LaunchPolicy::Predict}) {
    for (const bool asNccl : {false, true}) {
      const BackendPtr group =
          checkedDoNothing(c10::make_intrusive<c10d::HashStore>(), 0, 1, policy, asNccl);
      const auto allocated = [&] {
        const std::uint64_t before = allocations();
        for (int i = 0; i < 20'000; ++i) {
          group->allreduce(tensors, {.asyncOp = false});
        }
        return allocations() - before;
      };
      EXPECT_GT(allocated(), 0);
      // On a GPU's path, the queues grow once if a worker is slow to finish its poll.
      EXPECT_LE(allocated(), asNccl ? 50 : 0);
    }
  }
}

}  // namespace
}  // namespace checked_nccl::test
