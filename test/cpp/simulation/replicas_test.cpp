// The comparison of replicas on the simulator, in jobs whose ranks leave as soon as they can.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/protocol/wire.hpp"
#include "simulation/scenarios.hpp"

namespace checked_nccl::test::replicas {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<Step>& programOf(Scenario& scenario, Rank rank) {
  return scenario.programs[static_cast<std::size_t>(rank)];
}

/// Some of them have three levels in their tree.
Rank sizeFor(std::uint64_t seed) { return seed % 10 == 0 ? 80 : static_cast<Rank>(3 + seed % 10); }

TEST(Simulation, ADriftGetsOneReportAndEqualReplicasNone) {
  for (std::uint64_t seed = 200; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    const Rank size = sizeFor(seed);
    const auto any = [&] { return static_cast<Rank>(random() % static_cast<std::uint64_t>(size)); };
    const Rank culprit = any();
    const std::uint64_t from = 1 + random() % 4;  // The last of them is beyond the job's end.
    Scenario scenario = drifting(size, culprit, from);
    scenario.replicas = random() % 2 == 0 ? ReplicaPolicy::Warn : ReplicaPolicy::Error;
    if (from != 1 &&
        scenario.replicas == ReplicaPolicy::Warn) {  // A rank leaves out its first step.
      std::vector<Step>& program = programOf(scenario, any());
      program.erase(program.begin() + 1);
    }
    const Outcome outcome = simulate(scenario, seed);
    ASSERT_THAT(outcome.violations, IsEmpty());
    const auto headline = HasSubstr(cat("differs on rank ", culprit, " "));
    if (from <= 3 && scenario.replicas == ReplicaPolicy::Warn) {
      ASSERT_THAT(outcome.warnings, ElementsAre(headline));
    } else {
      ASSERT_THAT(outcome.warnings, IsEmpty());
    }
    if (from <= 3 && scenario.replicas == ReplicaPolicy::Error) {
      ASSERT_EQ(outcome.reports.size(), 1U);
      ASSERT_THAT(outcome.reports.begin()->second->text, headline);
      ASSERT_EQ(outcome.raisers, static_cast<std::size_t>(size));
    } else {
      ASSERT_THAT(outcome.reports, IsEmpty());
    }
  }
}

TEST(Simulation, ARequestEndsOnEveryRankWhoeverDiesInIt) {
  for (std::uint64_t seed = 200; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const Rank size = sizeFor(seed);
    const auto culprit = static_cast<Rank>(seed / 3 % static_cast<std::uint64_t>(size));
    const bool differs = seed % 3 != 0;
    const bool dies = seed % 3 == 2;
    Scenario scenario = drifting(size, 0, 1);
    for (Rank rank = 0; rank < size; ++rank) {
      programOf(scenario,
                rank) = {{.type = Step::Type::Request,
                          .call = shared({.op = Op::CheckReplicas}),
                          .sample = sampleOf(1, {differs && rank == culprit ? 2.0F : 1})}};
      programOf(scenario, rank).front().sample.occasion = Occasion::Request;
    }
    if (dies) {
      std::vector<Step>& program = programOf(scenario, culprit);
      program.insert(program.begin(),
                     {.type = Step::Type::DieLater, .duration = 2ms * (seed % 41)});
    }
    const Outcome outcome = simulate(scenario, seed);
    ASSERT_THAT(outcome.violations, IsEmpty());
    ASSERT_GE(outcome.raisers, static_cast<std::size_t>(differs ? size - (dies ? 1 : 0) : 0));
    ASSERT_TRUE(dies || outcome.reports.size() == (differs ? 1U : 0U));
    for (const auto& [id, report] : outcome.reports) {
      ASSERT_EQ(nlohmann::json::parse(report->json)["suspects"], nlohmann::json{culprit})
          << report->text;
    }
  }
}

TEST(Simulation, WhatEqualReplicasSendGrowsWithNeitherTheModelNorTheJob) {
  const auto traffic = [](Rank size, std::size_t tensors) {
    Scenario scenario = drifting(size, 0, 9, tensors);
    std::size_t bytes = 0;
    const Outcome outcome = simulate(scenario, 1, [&](const Message& message) {
      std::visit(
          [&](const auto& content) {
            if constexpr (requires { content.topic; }) {
              EXPECT_NE(content.topic.kind, Topic::Kind::Samples);
              bytes += content.topic.kind == Topic::Kind::Digests ? encode(message).size() : 0;
            }
          },
          message);
    });
    EXPECT_THAT(outcome.violations, IsEmpty());
    return static_cast<double>(bytes) / (size - 1);
  };
  const double small = traffic(4, 1);
  EXPECT_GT(small, 0);
  EXPECT_EQ(traffic(4, 500), small);
  EXPECT_LE(traffic(120, 1), small);
}

}  // namespace
}  // namespace checked_nccl::test::replicas
