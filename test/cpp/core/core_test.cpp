#include <gtest/gtest.h>

#include <random>

#include "calls.hpp"
#include "core/base/text.hpp"
#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl::test {
namespace {

Vote merged(const std::vector<Call>& calls) {
  Vote vote = voteFor(calls.front(), 0);
  for (std::size_t i = 1; i < calls.size(); ++i) {
    vote.merge(voteFor(calls[i], i));
  }
  return vote;
}

/// Each field is usually the same, so that many pairs differ in one field or none.
Call randomCall(std::mt19937& random) {
  const auto rarely = [&] { return random() % 12 == 0; };
  const std::vector<std::vector<std::int64_t>> shapes = {{6}, {2, 3}, {3, 2}, {1, 6}, {2, 1, 3},
                                                         {},  {1},    {0},    {0, 3}, {7}};
  Call call = makeCall(rarely() ? Op::AllGather : Op::AllReduce, {});
  call.form.piecewise = rarely();
  call.reduction.factor = rarely() ? "0.5" : "";
  call.tensors.resize(rarely() ? 2 : 1);
  for (TensorSpec& tensor : call.tensors) {
    tensor = {.dtype = rarely() ? "int32" : "float32",
              .shape = shapes[random() % shapes.size()],
              .order = rarely() ? std::vector{1, 0} : std::vector<int>{},
              .sparseDims = rarely() ? 1 : -1};
  }
  call.reduction.name = rarely() ? "MAX" : "SUM";
  call.options.label = rarely() ? "loss" : "";
  call.options.anyLabel = rarely();
  call.purpose.module = rarely() ? "layers.0" : rarely() ? "layers.1" : "";
  call.form.perRank = rarely();
  call.peer = rarely() ? 1 : 0;
  call.creation.members = rarely() ? Ranks{0, 1} : Ranks{};
  call.options.parameters.resize(rarely() ? 1 : 0, {rarely() ? "a" : "b", "float32[2]"});
  return call;
}

TEST(Vote, RejectsExactlyWhatADiagnosisCanExplain) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int approved = 0;
  for (int round = 0; round < 50000; ++round) {
    const Call a = randomCall(random);
    const Call b = randomCall(random);
    const bool approves = merged({a, b}).approves(SitePolicy::Warn);
    ASSERT_EQ(approves, difference(a, b) == Field::None) << spell(a).text << " " << spell(b).text;
    approved += approves ? 1 : 0;
  }
  EXPECT_GT(approved, 1000);
}

TEST(Vote, AFlatTensorDoesNotHideTwoShapesThatDiffer) {
  std::vector<std::vector<std::int64_t>> shapes = {{2, 3}, {3, 2}, {6}};
  do {
    EXPECT_FALSE(merged({makeCall(Op::AllReduce, shapes[0]), makeCall(Op::AllReduce, shapes[1]),
                         makeCall(Op::AllReduce, shapes[2])})
                     .approves(SitePolicy::Warn));
  } while (std::ranges::next_permutation(shapes).found);
}

TEST(Vote, AllToAllPartsMustAgreePairwiseNotJustInTotal) {
  const auto call = [](const std::vector<int>& sends, const std::vector<int>& recvs) {
    Call made{.op = Op::AllToAllSingle};
    for (std::size_t i = 0; i < sends.size(); ++i) {
      made.form.sends.push_back({"float32", {sends[i]}});
      made.form.recvs.push_back({"float32", {recvs[i]}});
    }
    return made;
  };
  EXPECT_TRUE(merged({call({1, 2}, {1, 3}), call({3, 4}, {2, 4})}).approves(SitePolicy::Warn));
  EXPECT_FALSE(merged({call({1, 2}, {1, 2}), call({3, 4}, {3, 4})}).approves(SitePolicy::Warn));
}

TEST(Vote, TheMembersOfEachChildOfASplitMustListTheSameRanks) {
  const auto approves = [](const std::vector<Ranks>& children) {
    std::vector<Call> calls;
    for (const Ranks& child : children) {
      const auto own = std::ranges::find(child, static_cast<Rank>(calls.size()));
      calls.push_back(
          {.op = Op::SplitGroup,
           .creation = {
               .child = child,
               .childPlace = own == child.end() ? -1 : static_cast<int>(own - child.begin())}});
    }
    return merged(calls).approves(SitePolicy::Warn);
  };
  EXPECT_TRUE(approves({{0, 2}, {1}, {0, 2}}));
  EXPECT_TRUE(approves({{2, 0}, {2, 0}, {2, 0}}));
  EXPECT_FALSE(approves({{0, 2}, {1}, {2, 0}}));
  EXPECT_FALSE(approves({{0, 1}, {1, 2}, {1, 2}}));
  EXPECT_FALSE(approves({{0, 1}, {0}, {2}}));
}

TEST(Site, AnInnerPartOfAStackIsTheSameSiteUnderAnyPrefix) {
  const SitePtr whole = makeSite({{"/a/hooks.py", 5, "hook"}, {"/a/train.py", 9, "main"}});
  EXPECT_TRUE(sameSite(*whole, *makeSite({{"/b/hooks.py", 5, "hook"}})));
  EXPECT_TRUE(sameSite(*whole, *unknownSite()));
  EXPECT_FALSE(sameSite(*whole, *makeSite({{"/a/train.py", 9, "main"}})));
}

TEST(Vote, ValuesOfOneKindOfNameMustAgreeInAnyOrderOfMerging) {
  const auto named = [](ValueName name) {
    Call call = makeCall(Op::AllReduce, {1});
    call.purpose.value = std::move(name);
    return call;
  };
  const Call loss = named({.logged = "loss", .metric = "MeanMetric"});
  EXPECT_FALSE(merged({loss, named({.metric = "MeanMetric"}), named({})}).sitesMatter());
  EXPECT_TRUE(merged({loss, named({}), named({.logged = "tokens"})}).sitesMatter());
  EXPECT_TRUE(merged({named({}), named({.metric = "SumMetric"}), loss}).sitesMatter());
}

TEST(ControlFlow, FindsWhatGovernsALineWhateverTheTextAroundIt) {
  const ControlFlow controlFlow(
      "def train():\r\n"
      "\tif done: return\r\n"
      "\tfor batch in (loader,  # if not this:\r\n"
      "other):\r\n"
      "\t\ttext = \'\'\'\r\n"
      "if nor_this: #\'\'\'\r\n"
      "\t\tif rank == 0 and \\\r\n"
      " step:\r\n"
      "\t\t\tcontinue\r\n"
      "\t\telse:\r\n"
      "\r\n"
      "\t\t\tsave()\r\n"
      "\tiffy()\r\n"
      "run()");
  const auto around = [&](int line) {
    std::vector<std::string> clauses;
    for (const Clause& clause : controlFlow.around(line)) {
      clauses.push_back(cat(clause.first, "-", clause.last, " ", clause.text, " ", clause.escape));
    }
    return join(clauses, "; ");
  };
  EXPECT_EQ(around(12),
            "10-12 if rank == 0 and step: ... else 0; 7-12 if rank == 0 and step 0; "
            "3-12 for batch in (loader, other) 9; 2-13 if done 0");
  EXPECT_EQ(around(13), "2-13 if done 0");
  EXPECT_EQ(around(14), "");
}

TEST(Text, RanksAreFoldedIntoRuns) {
  EXPECT_EQ(rankList({2}), "rank 2");
  EXPECT_EQ(rankList({3, 0, 1}), "ranks 0-1,3");
  EXPECT_EQ(rankList({0, 2, 4, 6, 8, 10, 12, 14}), "ranks 0,2,4,6,8,10,... (8 in all)");
}

TEST(Text, OnlyPrintableCharactersPass) {
  EXPECT_EQ(printable("loss/\xc3\xa9\xe2\x82\xac"), "loss/\xc3\xa9\xe2\x82\xac");
  EXPECT_EQ(printable("\x1b[0m\n\xc2\x9b\xff\xe2\x82"), R"(\x1b[0m\n\xc2\x9b\xff\xe2\x82)");
}

TEST(Suspects, AreTheMinorityAndNoneOnATie) {
  EXPECT_EQ(minority({{3}, {0, 1}, {2}}), (Ranks{2, 3}));
  EXPECT_EQ(minority({{0, 1}, {2, 3}, {4}}), Ranks{});
}

TEST(Report, PointsAtTheFieldThatDiffers) {
  const Finding finding{.suspects = {2},
                        .group = "default",
                        .seq = 412,
                        .summary = "rank 2 differs in shape",
                        .marked = Field::Shape,
                        .rows = {{{0, 1, 3}, shared(makeCall(Op::AllReduce, {4}, 88))},
                                 {{2}, shared(makeCall(Op::AllReduce, {1}, 94))}},
                        .helps = {{"same_shape"_code, "Pad it."}},
                        .outcome = "Nothing was sent."};
  EXPECT_EQ(render(finding, 1)->text,
            R"(checked_nccl: mismatch at call 412 of group "default": rank 2 differs in shape

  ranks 0-1,3   all_reduce(float32[4], SUM, cpu)   train.py:88 in main
  rank 2        all_reduce(float32[1], SUM, cpu)   train.py:94 in main
                                  ^^^

  help: Pad it.
  Nothing was sent.)");
}

}  // namespace
}  // namespace checked_nccl::test
