// Written programs on the simulator, for what generated ones reach too seldom.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/base/text.hpp"
#include "simulation/scenarios.hpp"

namespace checked_nccl::test {
namespace {

using Json = nlohmann::json;

// Rank 1 begins to wait for the frozen rank 2, in another group, just as rank 0's call times out.
TEST(Simulation, ATimeoutDoesNotBlameARankThatIsHeldUpItself) {
  const CallPtr call = shared(makeCall(Op::AllReduce, {1}));
  for (Time late = 5500ms; late < 6s; late += 10ms) {
    const Scenario scenario{.hosts = {0, 1, 2},
                            .groups = {{{0, 1}}, {{1, 2}}},
                            .programs = {{{.call = call}},
                                         {sleeping(late), {.group = 1, .call = call}},
                                         {{Step::Type::Freeze}}},
                            .timeout = 6s,
                            .hop = 100us};
    const Outcome outcome = simulate(scenario, 1);
    ASSERT_THAT(outcome.reports, testing::Not(testing::IsEmpty()));
    for (const auto& [id, report] : outcome.reports) {
      EXPECT_EQ(Json::parse(report->json)["suspects"], Json{2}) << report->text;
    }
  }
}

Scenario gpuJob(std::vector<Group> groups, std::vector<std::vector<Step>> programs) {
  Scenario scenario{.hosts = std::vector<std::uint64_t>(programs.size()),
                    .groups = std::move(groups),
                    .programs = std::move(programs),
                    .timeout = 12s,
                    .hop = 100us};
  std::iota(scenario.hosts.begin(), scenario.hosts.end(), 0);
  return scenario;
}

TEST(Simulation, AGateStopsAMismatchUnlessItHasGivenWay) {
  const auto launches = [](Time late) {
    const Step sum = onGpu(0, makeCall(Op::AllReduce, {4}));
    Scenario scenario =
        gpuJob({{{0, 1, 2}, true}},
               {{sum}, {sleeping(late), onGpu(0, makeCall(Op::AllReduce, {3}))}, {sum}});
    scenario.hosts = {0, 0, 0};
    const Outcome outcome = simulate(scenario, 1);
    EXPECT_THAT(outcome.reports, testing::SizeIs(1));
    return outcome.gpuLaunches;
  };
  EXPECT_EQ(launches(900ms), 0);
  EXPECT_EQ(launches(1100ms), 2);
}

TEST(Simulation, ARankThatLeavesWaitsForTheLateSenderOfItsGpuRecv) {
  const Outcome outcome = simulate(
      gpuJob({{{0, 1}, true}},
             {{onGpu(0, makeCall(Op::Recv, {1}, 1, 1))},
              {sleeping(3s), onGpu(0, makeCall(Op::Send, {1}, 1, 0)), {Step::Type::WaitAll}}}),
      1);
  EXPECT_THAT(outcome.reports, testing::IsEmpty());
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
}

TEST(Simulation, ARankThatLeavesGivesUpAGpuRecvThatHasNoSender) {
  const Outcome outcome = simulate(
      gpuJob({{{0, 1}, true}}, {{onGpu(0, makeCall(Op::Recv, {1}, 1, 1))}, {sleeping(3s)}}), 1);
  EXPECT_THAT(outcome.reports, testing::IsEmpty());
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
}

// Rank 1's GPU waits for the frozen rank 2. Behind that, it reads a result or launches a call.
TEST(Simulation, ATimeoutDoesNotBlameARankThatIsHeldUpByItsGpu) {
  const Step first = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step stuck = onGpu(1, makeCall(Op::AllReduce, {1}));
  const Step read{Step::Type::WaitAll};
  for (const Step& next : {read, first}) {
    const Outcome outcome =
        simulate(gpuJob({{{0, 1}, true}, {{1, 2}, true}},
                        {{first, read}, {sleeping(2s), stuck, next, read}, {{Step::Type::Freeze}}}),
                 1);
    ASSERT_THAT(outcome.reports, testing::Not(testing::IsEmpty()));
    for (const auto& [id, report] : outcome.reports) {
      EXPECT_EQ(Json::parse(report->json)["suspects"], Json{2}) << report->text;
    }
  }
}

// Rank 2's GPU holds up the call before the fault. Rank 1 reads its result, and rank 0 aborts it.
TEST(Simulation, ARankThatIsBlockedOnACallFromBeforeTheFaultEndsBeforeAPeerAborts) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step other = onGpu(1, makeCall(Op::AllReduce, {1}));
  Scenario scenario = gpuJob({{{0, 1, 2}, true}, {{2, 3}, true}},
                             {{sum, sleeping(2s), sum},
                              {sum, {Step::Type::WaitAll}},
                              {other, sum, onGpu(0, makeCall(Op::AllReduce, {2}))},
                              {sleeping(20s), other}});
  scenario.hosts = {0, 0, 0, 0};
  scenario.lingers = true;
  scenario.timeout = 60s;
  const Outcome outcome = simulate(scenario, 1);
  EXPECT_THAT(outcome.reports, testing::Not(testing::IsEmpty()));
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
}

// Rank 3 dies, so that a call never ends on ranks 1 and 2. Behind it, rank 1 has a send for rank 0.
TEST(Simulation, AnAbortWaitsForTheReaderOfACallThatIsQueuedBehindIt) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step slow = onGpu(2, makeCall(Op::AllReduce, {1}));
  const Step read{Step::Type::WaitAll};
  const Step recv = onGpu(1, makeCall(Op::Recv, {1}, 1, 1));
  const Step send = onGpu(1, makeCall(Op::Send, {1}, 1, 0));
  for (int variant = 0; variant < 48; ++variant) {
    // Rank 2 may be in the reader's group, and may get the error well after rank 1.
    Scenario scenario = gpuJob({{{1, 2, 3}, true},
                                {(variant & 1) != 0 ? Ranks{0, 1, 2} : Ranks{0, 1}, true},
                                {{3, 4}, true}},
                               {{recv, read},
                                {sum, send, sleeping(1s), sum, sleeping(1s), sum},
                                {sum, sleeping(1s), sum, sleeping(1s + variant / 8 * 150ms), sum},
                                {slow, sum, sleeping(900ms), {Step::Type::Die}},
                                {sleeping(10s)}});
    scenario.policy = LaunchPolicy::Gate;
    scenario.lingers = (variant & 2) != 0;
    scenario.destroys = (variant & 4) != 0;
    const Outcome outcome = simulate(scenario, 1);
    EXPECT_THAT(outcome.reports, testing::Not(testing::IsEmpty()));
    EXPECT_THAT(outcome.violations, testing::IsEmpty()) << "variant " << variant;
  }
}

constexpr std::size_t kLargeJob = 110;  ///< More ranks than get each one's final status.

Scenario largeJob() {
  Scenario scenario = gpuJob({{Ranks(kLargeJob)}}, std::vector<std::vector<Step>>(kLargeJob));
  std::iota(scenario.groups[0].members.begin(), scenario.groups[0].members.end(), 0);
  return scenario;
}

void expectReport(const Scenario& scenario, const std::string& kind, const Ranks& suspects) {
  const Outcome outcome = simulate(scenario, 1);
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
  ASSERT_THAT(outcome.reports, testing::SizeIs(1));
  const Report& report = *outcome.reports.begin()->second;
  EXPECT_EQ(Json::parse(report.json)["kind"], kind) << report.text;
  EXPECT_EQ(Json::parse(report.json)["suspects"], Json(suspects)) << report.text;
}

// Rank 1 has its error, and waits for its GPU. The frozen rank 0 holds up the abort that would free
// it, and meanwhile rank 2 times out on rank 1 in another group.
TEST(Simulation, ARankThatWaitsForItsAbortIsNotCalledSlow) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step other = onGpu(1, makeCall(Op::AllReduce, {1}));
  for (Time late = 250ms; late < 3s; late += 250ms) {
    Scenario scenario =
        gpuJob({{{0, 1}, true}, {{1, 2}, true}},
               {{{Step::Type::Freeze}}, {sum, sleeping(8500ms), sum}, {sleeping(late), other}});
    scenario.policy = LaunchPolicy::Gate;
    scenario.lingers = true;
    expectReport(scenario, "timeout", {0});
  }
}

// As above, but rank 1 has destroyed the failed group and made another call, so that only the
// waiting abort shows its error.
TEST(Simulation, ARankThatWaitsForTheAbortOfADestroyedGroupIsNotCalledSlow) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step other = onGpu(1, makeCall(Op::AllReduce, {1}));
  const Step goOn{.group = 2, .call = shared(makeCall(Op::AllReduce, {1}))};
  Scenario scenario = gpuJob({{{0, 1}, true}, {{1, 2}, true}, {{1}}},
                             {{{Step::Type::Freeze}},
                              {sum, sleeping(8500ms), {Step::Type::Abandon}, goOn, sleeping(30s)},
                              {sleeping(1500ms), other}});
  scenario.policy = LaunchPolicy::Gate;
  expectReport(scenario, "timeout", {0});
}

TEST(Simulation, RanksThatHaveAllLeftALargeJobAreNotTakenForDead) {
  Scenario scenario = largeJob();
  const Step sum{.call = shared(makeCall(Op::AllReduce, {1}))};
  scenario.programs[0] = {sleeping(1s), sum};
  expectReport(scenario, "skipped", {0});

  scenario.programs.assign(kLargeJob, {{.call = sum.call, .trouble = Step::Trouble::RefusedByAll}});
  scenario.programs[0].insert(scenario.programs[0].begin(), sleeping(1s));
  EXPECT_THAT(simulate(scenario, 1).reports, testing::IsEmpty());
}

TEST(Simulation, AFarRankThatHasLeftIsToldFromOneThatHasDied) {
  const Step sum{.group = 1, .call = shared(makeCall(Op::AllReduce, {1}))};
  const Step recv{.call = shared(makeCall(Op::Recv, {1}, 1, 30, 1))};
  for (const Step& step : {sum, recv}) {
    Scenario scenario = largeJob();
    scenario.groups.push_back({{0, 30}});
    scenario.programs.assign(kLargeJob, {sleeping(3s)});
    scenario.programs[0] = {sleeping(1s), step};
    scenario.programs[30] = {};
    expectReport(scenario, "skipped", {30});
    scenario.programs[30] = {{Step::Type::Die}};
    expectReport(scenario, "rank_lost", {30});
  }
}

// Rank 2 comes first, and leaves out rank 1, which is late.
TEST(Simulation, AReportOfDifferingMembersCountsTheRanksThatItsAuthorLeftOut) {
  const Step make{.type = Step::Type::NewGroup, .group = 1};
  for (Time late = 90ms; late < 200ms; late += 10ms) {
    expectReport(gpuJob({{{0, 1, 2}}, {{0, 1, 2}, false, true}},
                        {{sleeping(late), make},
                         {sleeping(late + 200ms), make},
                         {{.type = Step::Type::NewGroup, .group = 1, .members = {0, 2}}}}),
                 "mismatch", {2});
  }
}

// Rank 0 waits in two groups at once, and asks more ranks than it can ask itself.
TEST(Simulation, AQueryIsNotPassedOnToARankThatItsRelayHasNeverMet) {
  const CallPtr call = shared(makeCall(Op::AllReduce, {1}));
  Scenario scenario{.hosts = std::vector<std::uint64_t>(70),
                    .groups = {{{0}}, {{0}}},
                    .programs = {{{.call = call, .blocking = false}, {.group = 1, .call = call}}},
                    .timeout = 60s,
                    .hop = 100us,
                    .meetsByGroup = true};
  for (Rank rank = 1; rank < 70; ++rank) {
    const std::size_t group = rank % 2 == 0 ? 0 : 1;
    scenario.groups[group].members.push_back(rank);
    scenario.programs.push_back({sleeping(1s), {.group = group, .call = call}});
  }
  bool relayed = false;
  const Outcome outcome = simulate(scenario, 1, [&](const Message& message) {
    const auto* query = std::get_if<Question>(&message);
    relayed = relayed || (query != nullptr && !query->onward.empty());
  });
  EXPECT_TRUE(relayed);
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
  EXPECT_THAT(outcome.reports, testing::IsEmpty());
}

TEST(Simulation, AHostThatVanishesIsFoundLongBeforeTheTimeoutAndAFrozenRankIsNot) {
  const Step sum{.call = shared(makeCall(Op::AllReduce, {1}))};
  Scenario scenario = gpuJob(
      {{{0, 1, 2}}},
      {{sum, sum}, {sum, sum}, {sum, sleeping(1s), {Step::Type::CutOffHost}, {Step::Type::Die}}});
  scenario.timeout = 100s;
  expectReport(scenario, "rank_lost", {2});
  const Outcome outcome = simulate(scenario, 1);
  EXPECT_THAT(outcome.reports.begin()->second->text,
              testing::HasSubstr("its host has not answered"));
  EXPECT_LT(outcome.lastRaise, 60s);
  scenario.programs[2] = {sum, {Step::Type::Freeze}};
  expectReport(scenario, "timeout", {2});
}

TEST(Simulation, MessagesThatBrokenConnectionsLoseAreSentAgain) {
  Scenario scenario = gpuJob(
      {{{0, 1, 2}}}, {3, std::vector<Step>(200, {.call = shared(makeCall(Op::AllReduce, {1}))})});
  scenario.resets = true;
  const Outcome outcome = simulate(scenario, 1);
  EXPECT_GT(outcome.resent, 10);
  EXPECT_THAT(outcome.reports, testing::IsEmpty());
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
}

TEST(Simulation, EveryMemberConnectsOnceWhoeverAsks) {
  for (const Ranks& connectors : {Ranks{0}, {5}, {0, 5, 69}}) {
    const Scenario scenario = connecting(connectors);
    EXPECT_THAT(simulate(scenario, 1).connected,
                testing::UnorderedElementsAreArray(scenario.groups[0].members));
  }
}

TEST(Simulation, AStallIsOneNoticeHoweverManyGroupsWait) {
  EXPECT_THAT(
      simulate(stalling(12), 1).notices,
      testing::ElementsAre(testing::EndsWith("for rank 11"), testing::HasSubstr("withdrawn")));
}

TEST(Simulation, AStallIsNoticedThoughTheArbiterIsFrozen) {
  Scenario scenario = stalling(3);
  scenario.programs.front() = {{Step::Type::Freeze}};
  EXPECT_THAT(simulate(scenario, 1).notices, testing::Contains(testing::EndsWith("for rank 2")));
}

TEST(Simulation, RanksThatFindAFaultAsTheyLeaveWriteOneReport) {
  const auto unawaited = [](std::int64_t size) {
    return Step{.call = shared(makeCall(Op::AllReduce, {size})), .blocking = false};
  };
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    const Scenario scenario{
        .hosts = {0, seed % 2, 0},
        .groups = {{{0, 1, 2}}},
        .programs = {{unawaited(2), sleeping(seed / 2 * 1ms)}, {unawaited(3)}, {unawaited(2)}},
        .timeout = 60s,
        .longestDelay = 5ms};
    ASSERT_THAT(simulate(scenario, seed).reports, testing::SizeIs(1)) << "seed " << seed;
  }
}

// Ranks 1 and 2 find the fault while rank 0, their coordinator, is busy with the same answers.
TEST(Simulation, ABusyArbiterLeavesOneReport) {
  for (const auto& [tensors, busy] : {std::pair<std::size_t, Time>(1, 900ms), {20'000, 1500ms}}) {
    Call call = makeCall(Op::AllReduce, {1});
    call.tensors.resize(tensors, call.tensors.front());
    const CallPtr right = shared(call);
    call.tensors.back().shape = {2};
    const CallPtr wrong = shared(call);
    for (Time start = 45ms; start < 100ms; start += 10ms) {
      const Step pause{.type = Step::Type::Pause, .duration = busy};
      const Scenario scenario{.hosts = {0, 0, 1},
                              .groups = {{{0, 1, 2}}},
                              .programs = {{{.call = right, .blocking = false},
                                            sleeping(start),
                                            pause,
                                            {Step::Type::WaitAll}},
                                           {{.call = wrong}},
                                           {{.call = right}}},
                              .timeout = 60s,
                              .hop = 10ms};
      EXPECT_THAT(simulate(scenario, 1).reports, testing::SizeIs(1)) << seconds(start);
    }
  }
}

}  // namespace
}  // namespace checked_nccl::test
