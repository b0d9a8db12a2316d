// Each test changes one piece of evidence, and looks at the diagnosis before and after.

#include <gmock/gmock.h>

#include "core/base/text.hpp"
#include "core/scene.hpp"

namespace checked_nccl::test::diagnoses {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

Call sum(int line = 1, std::int64_t size = 4) { return makeCall(Op::AllReduce, {size}, line); }
Call recvFrom(Rank peer, int tag = 0) { return makeCall(Op::Recv, {4}, 1, peer, tag); }
Call sendTo(Rank peer, int tag = 0) { return makeCall(Op::Send, {4}, 1, peer, tag); }
std::string textOf(const Finding& finding) { return render(finding, 1)->text; }

testing::AssertionResult finds(const std::optional<Diagnosis>& found, Kind kind,
                               const Ranks& suspects, const std::string& sentence) {
  if (!found) {
    return testing::AssertionFailure() << "there is no diagnosis";
  }
  const Finding& finding = found->finding;
  const std::string text = textOf(finding);
  return testing::AssertionResult(finding.kind == kind && finding.suspects == suspects &&
                                  text.find(sentence) != std::string::npos)
         << "suspects " << bracketed(finding.suspects) << " in\n"
         << text;
}

testing::AssertionResult finds(const std::optional<Cycle>& found, Proof proof,
                               const std::string& sentence) {
  if (!found || found->proof != proof) {
    return testing::AssertionFailure() << "there is no cycle with that proof";
  }
  return finds(found->diagnosis, Kind::Deadlock, {}, sentence);
}

TEST(DiagnoseMismatch, BlamesTheMinority) {
  Scene scene(3);
  scene.make({0, 1}, sum());
  EXPECT_FALSE(diagnoseMismatch(scene.stuck()));
  scene.make({2}, sum(1, 5));
  const auto found = diagnoseMismatch(scene.stuck());
  ASSERT_TRUE(finds(found, Kind::Mismatch, {2}, "rank 2 differs in shape"));
  EXPECT_THAT(textOf(found->finding), HasSubstr("Pad or resize"));
  EXPECT_EQ(found->maxWait, 0s);
}

TEST(DiagnoseMismatch, WaitsForTheRankThatWouldBreakATie) {
  Scene scene(3);
  scene.make({0}, sum());
  scene.make({1}, sum(2, 5));
  const auto found = diagnoseMismatch(scene.stuck());
  ASSERT_TRUE(finds(found, Kind::Mismatch, {}, "not known what rank 2 would have called"));
  EXPECT_THAT(textOf(found->finding), HasSubstr(kSameOrder));
  EXPECT_GT(found->maxWait, 0s);
  scene.leave(2);
  EXPECT_EQ(diagnoseMismatch(scene.stuck())->maxWait, 0s);
}

TEST(DiagnoseMismatch, EndsAVotedDownCallThatNobodyExplains) {
  Scene scene(2);
  scene.make({0}, sum());
  scene.silence(1, Presence::Frozen);
  EXPECT_FALSE(diagnoseMismatch(scene.stuck()));
  scene.pending.rejectedByAll = true;
  EXPECT_TRUE(finds(diagnoseMismatch(scene.stuck()), Kind::Mismatch, {}, "not known how"));
}

TEST(DiagnoseMismatch, BlamesAFlawUnlessTheCallIsUnchecked) {
  Scene scene(2);
  Call flawed = sum();
  flawed.argumentError.why = "it has gaps";
  scene.make({0}, sum());
  scene.make({1}, flawed);
  EXPECT_TRUE(finds(diagnoseMismatch(scene.stuck()), Kind::InvalidCall, {1}, "it has gaps"));
  flawed.options.unchecked = true;
  scene.make({0}, sum(1, 5));
  scene.make({1}, flawed);
  EXPECT_FALSE(diagnoseMismatch(scene.stuck()));
}

TEST(DiagnoseMismatch, NamesThePartOfAnAllToAllThatDoesNotFit) {
  Scene scene(2);
  const TensorSpec part{"float32", {2}};
  Call call{.op = Op::AllToAll, .form = {.sends = {part, part}, .recvs = {part, part}}};
  scene.make({0, 1}, call);
  EXPECT_FALSE(diagnoseMismatch(scene.stuck()));
  scene.make({0}, call);
  call.form.sends[0].shape = {3};
  scene.make({1}, call);
  EXPECT_TRUE(finds(diagnoseMismatch(scene.stuck()), Kind::Mismatch, {},
                    "rank 1 sends float32[3] to rank 0, which expects float32[2]"));
}

TEST(DiagnoseSites, BlamesAnotherLineUnlessTheOpAllowsAny) {
  Scene scene(3);
  scene.make({0, 1}, sum(1));
  scene.make({2}, sum(2));
  EXPECT_TRUE(finds(diagnoseSites(scene.stuck(), true), Kind::Callsite, {2},
                    "rank 2 called from a different line"));
  EXPECT_TRUE(finds(diagnoseMismatch(scene.stuck(SitePolicy::Error)), Kind::Callsite, {2},
                    "callsite at call 1"));
  EXPECT_FALSE(diagnoseMismatch(scene.stuck(SitePolicy::Warn)));
  scene.make({0, 1}, makeCall(Op::Barrier, {}, 1));
  scene.make({2}, makeCall(Op::Barrier, {}, 2));
  EXPECT_FALSE(diagnoseSites(scene.stuck(), true));
}

TEST(DiagnoseCreation, HeedsOnlyTheListsOfMembers) {
  Scene scene(4);
  const auto listing = [](Ranks ranks) {
    return shared({.op = Op::NewGroup, .creation = {std::move(ranks)}});
  };
  scene.pending = {.callId = {Scene::kDefault, 0}, .call = listing({0, 1, 2})};
  scene.status(0).creation = scene.status(1).creation = scene.pending.call;
  scene.status(3).creation = listing({2, 3});
  EXPECT_FALSE(diagnoseCreation(scene.stuck()));
  scene.status(2).creation = listing({1, 2});
  EXPECT_TRUE(finds(diagnoseCreation(scene.stuck()), Kind::Mismatch, {2, 3},
                    "ranks 2-3 differ in members"));
}

TEST(DiagnoseCreation, SparesAGroupOfTheSameNameThatItsMembersMayHaveAgreedOn) {
  Scene scene(4);
  const auto waitsFor = [&](Rank rank, Ranks members) {
    scene.status(rank).creation = shared({.op = Op::NewGroup, .creation = {std::move(members)}});
    scene.status(rank).waits = {
        {.callId = {Scene::kOther, 0}, .call = scene.status(rank).creation}};
    scene.lane(rank, Scene::kOther).name = "default";
  };
  scene.status(0).creation = scene.status(1).creation =
      shared({.op = Op::NewGroup, .creation = {{0, 1}}, .argumentError = {"the name is taken"}});
  scene.pending = {.callId = {Scene::kDefault, 0}, .call = scene.status(0).creation};
  waitsFor(2, {2, 3});
  waitsFor(3, {2, 3});
  EXPECT_EQ(diagnoseCreation(scene.stuck())->audience, Ranks{});
  waitsFor(3, {1, 3});
  EXPECT_EQ(diagnoseCreation(scene.stuck())->audience, (Ranks{2, 3}));
}

TEST(DiagnoseRefusal, NeedsARankWhoseBackendTookTheCall) {
  Scene scene(3);
  scene.make({0, 1, 2}, sum());
  scene.lane(1).refusals = {{1, "no such dtype"}, {2, "a later error"}};
  EXPECT_TRUE(
      finds(diagnoseRefusal(scene.stuck()), Kind::InvalidCall, {1}, "it said: no such dtype"));
  scene.lane(0).refusals = scene.lane(2).refusals = {{1}};
  EXPECT_FALSE(diagnoseRefusal(scene.stuck()));
}

TEST(DiagnoseRefusal, GivesWayToADeath) {
  Scene scene(3);
  scene.make({0, 1, 2}, sum());
  scene.lane(1).refusals = {{1}};
  EXPECT_TRUE(diagnoseRefusal(scene.stuck()));
  scene.silence(2, Presence::Died);
  EXPECT_FALSE(diagnoseRefusal(scene.stuck()));
}

TEST(DiagnoseDeparture, TellsASkipFromAnException) {
  Scene scene(3);
  scene.make({0, 1}, sum());
  EXPECT_FALSE(diagnoseDeparture(scene.stuck()));
  scene.leave(2);
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::Skipped, {2},
                    "rank 2 left without making this all_reduce"));
  scene.status(2).raised = Raised{"KeyError"};
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::RankLost, {2}, "raised KeyError"));
}

TEST(DiagnoseDeparture, BlamesTheCallerIfMostRanksHaveLeft) {
  Scene scene(3);
  scene.make({0}, sum());
  scene.leave(1);
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::Skipped, {1}, "rank 1 left"));
  scene.leave(2);
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::Skipped, {0}, "only rank 0 made"));
}

TEST(DiagnoseDeparture, ExcusesADeadRankThatWasSeenToFinish) {
  Scene scene(2);
  scene.make({0, 1}, sum());
  scene.silence(1, Presence::Died);
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::RankLost, {1}, "rank 1 died"));
  scene.lane(0).finishedBy = {1};
  EXPECT_FALSE(diagnoseDeparture(scene.stuck()));
}

TEST(DiagnoseDeparture, LetsAnAnySourceRecvWaitForItsLastSender) {
  Scene scene(3);
  scene.make({0}, recvFrom(kAnyRank));
  scene.leave(1);
  EXPECT_FALSE(diagnoseDeparture(scene.stuck()));
  scene.leave(2);
  EXPECT_TRUE(finds(diagnoseDeparture(scene.stuck()), Kind::Skipped, {1, 2},
                    "left without the send for this recv"));
}

TEST(DiagnoseCycle, IsOnlyAsSureAsTheRanksAreStill) {
  Scene scene(2);
  scene.block(0, sum());
  scene.block(1, sum(), Scene::kOther);
  EXPECT_TRUE(finds(diagnoseCycle(scene.stuck()), Proof::Certain,
                    "waits for rank 0 in call 1 of group \"other\""));
  scene.status(1).sample->threads = {{.id = 7, .daemon = true}};
  EXPECT_TRUE(finds(diagnoseCycle(scene.stuck()), Proof::IdleThreads, "wait for each other"));
  scene.status(1).sample->threads[0].madeCalls = true;
  EXPECT_TRUE(finds(diagnoseCycle(scene.stuck()), Proof::OtherThreads, "wait for each other"));
  EXPECT_TRUE(waitsForAsker(scene.snapshot, 1));
  scene.snapshot.ranks[1].steady = false;
  EXPECT_FALSE(diagnoseCycle(scene.stuck()));
  EXPECT_FALSE(waitsForAsker(scene.snapshot, 1));
}

TEST(DiagnoseCycle, NamesTagsOnceTheOfferHasArrived) {
  Scene scene(2);
  scene.block(0, recvFrom(1, 5));
  scene.block(1, sendTo(0, 6));
  EXPECT_FALSE(diagnoseCycle(scene.stuck()));
  scene.lane(0).open.push_back(scene.lane(1).open.front());
  EXPECT_TRUE(finds(diagnoseCycle(scene.stuck()), Proof::Certain, "these have 5 and 6"));
  scene.status(1).waits[0].bounded = true;
  EXPECT_FALSE(diagnoseCycle(scene.stuck()));
}

TEST(DiagnoseCycle, ProvesACycleOnlyOnOneStreamAndForOpsThatWaitForAll) {
  const auto crossed = [](const Call& call, std::uint64_t secondStream, bool swapped = true) {
    Scene scene(2);
    scene.launch(0, call, Scene::kDefault, 1);
    scene.launch(0, call, Scene::kOther, secondStream);
    scene.launch(1, call, swapped ? Scene::kOther : Scene::kDefault, 1);
    scene.launch(1, call, swapped ? Scene::kDefault : Scene::kOther, secondStream);
    return diagnoseCycle(scene.stuck());
  };
  EXPECT_TRUE(finds(crossed(sum(), 1), Proof::Certain, "behind one that cannot end"));
  EXPECT_TRUE(finds(crossed(sum(), 2), Proof::Gpu, "its GPU waits for rank 1"));
  EXPECT_TRUE(finds(crossed(sum(1, 0), 1), Proof::Gpu, ".item()"));
  EXPECT_TRUE(finds(crossed(makeCall(Op::Broadcast, {4}, 1, 0), 1), Proof::Gpu, ".item()"));
  EXPECT_FALSE(crossed(sum(), 1, false));
}

TEST(DiagnoseLateness, FollowsWaitsToTheRankThatIsLate) {
  Scene scene(3);
  scene.block(0, recvFrom(1));
  EXPECT_TRUE(finds(diagnoseLateness(scene.stuck(), 2s), Kind::Timeout, {1}, "2 s for rank 1"));
  scene.block(1, recvFrom(2));
  scene.silence(2, Presence::Frozen);
  EXPECT_TRUE(finds(diagnoseLateness(scene.stuck(), 2s), Kind::Timeout, {2}, "is frozen"));
}

TEST(DiagnoseLateness, BlamesOnlySilentRanksForARunningCall) {
  Scene scene(2);
  scene.make({0, 1}, sum());
  scene.pending.matched = true;
  EXPECT_TRUE(finds(diagnoseLateness(scene.stuck(), 2s), Kind::Timeout, {}, "every rank made"));
  scene.silence(1, Presence::Unreachable);
  EXPECT_TRUE(finds(diagnoseLateness(scene.stuck(), 2s), Kind::Timeout, {1}, "is unreachable"));
}

TEST(NeededRanks, AreTheMembersUnlessAMessageHasOnePeer) {
  const LaneSpec lane{.members = {4, 2, 6}};
  EXPECT_EQ(neededRanks(lane, {.peer = 2}), lane.members);
  EXPECT_EQ(neededRanks(lane, {.callId = {.p2p = true}}), lane.members);
  EXPECT_EQ(neededRanks(lane, {.callId = {.p2p = true}, .peer = 2}), Ranks{2});
}

TEST(InternalError, IsUrgentAndBlamesNobody) {
  const ReportPtr report = render(describeInternalError(2, "a message was lost"), 1);
  EXPECT_TRUE(report->urgent);
  EXPECT_THAT(report->text,
              testing::StartsWith("checked_nccl: internal_error: the checker cannot go on\n\n"
                                  "  note: rank 2 found that a message was lost\n"));
  for (const char* part :
       {R"("suspects": [])", R"("group": "")", R"("seq": null)", "CHECKED_NCCL_DEBUG=1"}) {
    EXPECT_THAT(report->json, HasSubstr(part));
  }
}

TEST(Printable, EscapesWhatIsNotUtf8OrReordersALine) {
  EXPECT_EQ(printable("\xf0\x9f\x98\x80\xc2\xa0~"), "\xf0\x9f\x98\x80\xc2\xa0~");
  EXPECT_EQ(printable("\xe0\x80\xaf\xed\xa0\x80\xf4\x90\x80\x80\x7f"),
            R"(\xe0\x80\xaf\xed\xa0\x80\xf4\x90\x80\x80\x7f)");
  EXPECT_EQ(printable("\xe2\x80\xa8"), R"(\xe2\x80\xa8)");
}

}  // namespace
}  // namespace checked_nccl::test::diagnoses
