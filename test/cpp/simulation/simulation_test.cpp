// Generated programs, correct and faulty, on the simulator.
//
// SIMULATION_SEEDS sets how many are run, SIMULATION_FIRST where they start, and
// SIMULATION_FAILURES after how many failures they stop. SIMULATION_CORPUS names a folder in which
// to leave sample messages for the fuzzer.

#include <gmock/gmock.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "calls.hpp"
#include "core/base/check.hpp"
#include "core/base/ranks.hpp"
#include "core/protocol/wire.hpp"
#include "simulation/author.hpp"
#include "simulation/scale.hpp"
#include "transport/packets.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using Json = nlohmann::json;

constexpr std::array kFaultNames = {"shape",     "buffer", "exit",  "raise",   "death",   "freeze",
                                    "partition", "cycle",  "value", "refusal", "members", "loss"};
static_assert(kFaultNames.size() == kFaultCount);

/// The kind of report for each fault, and whether it names the culprit.
std::pair<const char*, bool> expected(Fault fault) {
  switch (fault) {
    case Fault::Shape:
    case Fault::Members:
      return {"mismatch", true};
    case Fault::Buffer:
      return {"mismatch", false};
    case Fault::Exit:
      return {"skipped", true};
    case Fault::Raise:
    case Fault::Die:
      return {"rank_lost", true};
    case Fault::Freeze:
    case Fault::Partition:
      return {"timeout", true};
    case Fault::Cycle:
      return {"deadlock", false};
    case Fault::Value:
      return {"bad_value", true};
    case Fault::Refusal:
      return {"invalid_call", true};
    case Fault::Loss:
      break;
  }
  return {"internal_error", false};
}

bool explains(const Author& author, const Planted& planted, const Report& report) {
  const Json json = Json::parse(report.json);
  const auto suspects = json["suspects"].get<Ranks>();
  const auto [kind, namesCulprit] = expected(planted.fault);
  Ranks culprits;
  std::ranges::transform(author.planted, std::back_inserter(culprits), &Planted::culprit);
  if (planted.fault ==
      Fault::Partition) {  // Each side blames ranks of the other, and none of its own.
    const auto hostOf = [&](Rank rank) {
      return author.scenario.hosts[static_cast<std::size_t>(rank)];
    };
    std::set<bool> sides;
    for (const Rank suspect : without(suspects, without(culprits, {planted.culprit}))) {
      sides.insert(hostOf(suspect) == hostOf(planted.culprit));
    }
    return json["kind"] == kind && !suspects.empty() &&
           (sides.size() <= 1 ||
            std::ranges::count(author.planted, Fault::Partition, &Planted::fault) > 1);
  }
  if (planted.fault == Fault::Refusal && json["kind"] == "rank_lost") {  // It left with that error.
    return contains(suspects, planted.culprit) && without(suspects, culprits).empty();
  }
  if (planted.fault == Fault::Loss && culprits.size() > 1 && json["kind"] == "rank_lost") {
    return true;  // A rank that leaves while its link is down is never heard of again.
  }
  if (planted.fault == Fault::Cycle && culprits.size() > 1 && json["kind"] == "timeout") {
    return suspects
        .empty();  // A call that the other fault keeps running might yet break the cycle.
  }
  if (planted.fault == Fault::Exit && culprits.size() > 1 && json["kind"] == kind) {
    // Where most of a small group have left, the suspects are the members that stayed.
    return without(suspects, culprits).empty() ||
           report.text.find(rankList(culprits) + " left without it") != std::string::npos;
  }
  if (planted.fault == Fault::Loss) {
    return json["kind"] == kind && report.text.find("messages were lost") != std::string::npos;
  }
  // A second fault can hide the ranks that would show which side of a difference is the odd one.
  return json["kind"] == kind &&
         (culprits.size() > 1 ? without(suspects, culprits).empty()
                              : suspects == (namesCulprit ? culprits : Ranks{}));
}

std::uint64_t setting(const char* name, std::uint64_t fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoull(value) : fallback;
}

/// Of ten programs, four are correct, five have one fault and one has two.
std::vector<Fault> faultsOf(std::uint64_t seed) {
  const std::uint64_t place = seed % 10;
  const std::uint64_t turn = seed / 10;
  const auto fault = [](std::uint64_t number) { return static_cast<Fault>(number % kFaultCount); };
  if (place < 4) {
    return {};
  }
  return place < 9 ? std::vector{fault(turn + place)}
                   : std::vector{fault(turn), fault(turn / kFaultCount)};
}

/// What went wrong with the program of this seed, or nothing.
std::string violationOf(std::uint64_t seed) {
  const Author author(seed, faultsOf(seed));
  Outcome outcome = simulate(author.scenario, seed);
  const bool faulty = std::ranges::any_of(author.planted, [&](const Planted& planted) {
    return planted.fault != Fault::Loss || outcome.lostMessages != 0;
  });
  if (faulty && outcome.reports.empty()) {
    outcome.violations.emplace_back("the fault was not reported");
  }
  for (const auto& entry : outcome.reports) {
    if (std::ranges::none_of(author.planted,
                             [&](auto& p) { return explains(author, p, *entry.second); })) {
      outcome.violations.push_back("a wrong report: " + entry.second->text);
    }
  }
  std::string faults;
  for (const auto& [fault, culprit] : author.planted) {
    faults += cat(", ", kFaultNames.at(static_cast<std::size_t>(fault)), " on rank ", culprit);
  }
  return outcome.violations.empty() ? ""
                                    : cat("seed ", seed, faults, ": ", outcome.violations.front());
}

TEST(Simulation, EveryProgramEndsWithTheRightVerdictOrNone) {
  const std::uint64_t first = setting("SIMULATION_FIRST", 0);
  const std::uint64_t end = first + setting("SIMULATION_SEEDS", 3000);
  const std::uint64_t mostFailures = setting("SIMULATION_FAILURES", 5);
  for (std::uint64_t seed = first, failures = 0; seed < end && failures < mostFailures; ++seed) {
    if (const std::string violation = violationOf(seed); !violation.empty()) {
      ++failures;
      ADD_FAILURE() << violation;
    }
  }
}

TEST(Simulation, ReachesEveryRareBranch) {
  const auto unreached = [] {
    std::vector<std::string> names;
    for (const RareBranch* branch : RareBranch::all()) {
      if (branch->count == 0) {
        names.emplace_back(branch->name);
      }
    }
    return names;
  };
  ASSERT_THAT(RareBranch::all(), testing::Not(testing::IsEmpty()));
  for (std::uint64_t seed = 0; seed < 20000 && !unreached().empty(); ++seed) {
    ASSERT_EQ(violationOf(seed), "");
  }
  EXPECT_THAT(unreached(), testing::IsEmpty());
}

TEST(Simulation, OneSeedAlwaysTakesTheSameSteps) {
  const auto steps = [](std::uint64_t seed) {
    std::string bytes;
    simulate(Author(seed, faultsOf(seed)).scenario, seed,
             [&](const Message& message) { bytes += encode(message); });
    return bytes;
  };
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    EXPECT_TRUE(steps(seed) == steps(seed)) << "seed " << seed;
  }
}

Step sleeping(Time duration) { return {.type = Step::Type::Sleep, .duration = duration}; }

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

Step onGpu(std::size_t group, Call call) {
  call.device = "cuda";
  call.onGpu = call.mayRunAhead = true;
  return {.group = group, .call = shared(std::move(call))};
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

// Rank 0 gives up a group in error, and goes on. Its call there is held up by rank 2's GPU.
TEST(Simulation, ARankThatAbandonsAGroupAbortsOnlyAfterItsPeersHaveTheError) {
  const Step sum = onGpu(0, makeCall(Op::AllReduce, {1}));
  const Step other = onGpu(1, makeCall(Op::AllReduce, {1}));
  const Step read{Step::Type::WaitAll};
  const Step goOn{.group = 2, .call = shared(makeCall(Op::AllReduce, {1}))};
  for (const auto& [next, summary] : {std::pair(sleeping({}), "rank 0 raised an exception"),
                                      {goOn, "rank 0 left before this all_reduce had finished"}}) {
    Scenario scenario = gpuJob({{{0, 1, 2}, true}, {{2, 3}, true}, {{0}}},
                               {{sum, sleeping(100ms), {Step::Type::Abandon}, next, sleeping(30s)},
                                {sum, read},
                                {other, sum, read},
                                {sleeping(30s), other}});
    scenario.timeout = 60s;
    const Outcome outcome = simulate(scenario, 1);
    EXPECT_THAT(outcome.violations, testing::IsEmpty());
    ASSERT_THAT(outcome.reports, testing::SizeIs(1));
    EXPECT_THAT(outcome.reports.begin()->second->text, testing::HasSubstr(summary));
  }
}

constexpr std::size_t kLargeJob = 110;  ///< More ranks than get each one's farewell.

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
    const auto* query = std::get_if<Query>(&message);
    relayed = relayed || (query != nullptr && !query->onward.empty());
  });
  EXPECT_TRUE(relayed);
  EXPECT_THAT(outcome.violations, testing::IsEmpty());
  EXPECT_THAT(outcome.reports, testing::IsEmpty());
}

/// More ranks than one tells itself, which all outlast the news.
Scenario connecting(const Ranks& connectors) {
  constexpr std::size_t kRanks = 70;
  Scenario scenario{.hosts = std::vector<std::uint64_t>(kRanks),
                    .groups = {{Ranks(kRanks)}},
                    .programs = {kRanks, {sleeping(2s)}},
                    .timeout = 60s,
                    .longestDelay = 60ms};
  std::iota(scenario.groups[0].members.begin(), scenario.groups[0].members.end(), 0);
  for (const Rank rank : connectors) {
    auto& program = scenario.programs[static_cast<std::size_t>(rank)];
    program.insert(program.begin(), {Step::Type::Connect});
  }
  return scenario;
}

TEST(Simulation, EveryMemberConnectsOnceWhoeverAsks) {
  for (const Ranks& connectors : {Ranks{0}, {5}, {0, 5, 69}}) {
    const Scenario scenario = connecting(connectors);
    EXPECT_THAT(simulate(scenario, 1).connected,
                testing::UnorderedElementsAreArray(scenario.groups[0].members));
  }
}

/// Each of the other ranks waits for the last, in a group of the two. That one sleeps for 40 s.
Scenario stalling(Rank size) {
  Scenario scenario = test::largeJob(size, 0);
  scenario.untilRaised = false;
  scenario.programs.back().push_back({.type = Step::Type::Sleep, .duration = 40s});
  for (Rank rank = 1; rank + 1 < size; ++rank) {
    const Step call{.group = scenario.groups.size(), .call = shared(makeCall(Op::AllReduce, {4}))};
    scenario.groups.push_back({.members = {rank, size - 1}});
    scenario.programs[static_cast<std::size_t>(rank)] = {
        call, {.type = Step::Type::Sleep, .duration = 1s}};
    scenario.programs.back().push_back(call);
  }
  scenario.programs.front().push_back({.type = Step::Type::Sleep, .duration = 45s});
  return scenario;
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

TEST(Simulation, EveryKindOfMessageSurvivesTheWire) {
  const char* corpus = std::getenv("SIMULATION_CORPUS");
  std::map<std::size_t, int> seen;
  const auto check = [&](const Message& message) {
    const std::string bytes = encode(message);
    const std::optional<Message> decoded = decode(bytes);
    ASSERT_TRUE(decoded);
    EXPECT_EQ(encode(*decoded), bytes);
    if (const int count = ++seen[message.index()]; corpus != nullptr && count % 50 == 1) {
      std::ofstream(cat(corpus, "/", message.index(), "-", count)) << packet(bytes);
    }
  };
  for (std::uint64_t seed = 0; seed < 20 * kFaultCount; ++seed) {
    simulate(Author(seed, faultsOf(seed)).scenario, seed, check);
  }
  simulate(connecting({5}), 0, check);
  simulate(stalling(3), 0, check);
  EXPECT_EQ(seen.size(), std::variant_size_v<Message>);
}

}  // namespace

}  // namespace checked_nccl::test
