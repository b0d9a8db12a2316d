// The sentences about GPUs and links, and about deadlocks through GPUs.

#include <nlohmann/json.hpp>

#include "core/evidence.hpp"
#include "core/failure/routine.hpp"

namespace checked_nccl::test::evidence_of_gpus {
namespace {

using namespace std::chrono_literals;

Call onGpu(Call call = makeCall(Op::AllReduce, {4})) {
  call.onGpu = true;
  return call;
}

/// All have launched the call long ago, and the GPU of rank 1 has got this far.
void launchAll(Scene& scene, Reach reach) {
  for (const Rank rank : scene.spec().members) {
    scene.launch(rank, onGpu(), Scene::kDefault, 1);
    scene.status(rank).now = 10s;
    scene.status(rank).queue.back().reach = rank == 1 ? reach : Reach::Inside;
  }
  scene.pending.matched = true;
}

ThreadState& waitForGpu(Scene& scene, Rank rank) {
  auto& threads = scene.status(rank).sample->threads;
  return threads.emplace_back(ThreadState{.main = true,
                                          .stack = {{"train.py", 3, "main"}},
                                          .blockedOn = BlockedOn::Gpu,
                                          .stream = 1,
                                          .blockedFor = 2s});
}

/// Its blame, its suspects and their hosts.
std::string verdictOn(const Scene& scene) {
  Finding finding = findingIn(scene);
  for (const Rank rank : ranksToLocate(finding)) {
    finding.processes.push_back({rank, cat("host", rank)});
  }
  const auto json = nlohmann::json::parse(render(finding, 1)->json);
  return cat(json["blame"].get<std::string>(), json["suspects"], json["suspect_hosts"]);
}

TEST(Gpus, OneThatIsStuck) {
  needs({"gpu_not_there", "gpu_work", "find_the_kernel"}, 3,
        [](Scene& s, bool given) { launchAll(s, given ? Reach::NotYet : Reach::Unknown); });
  needs({"gpu_work"}, 3, [](Scene& s, bool standsStill) {
    launchAll(s, Reach::NotYet);
    s.status(1).gpu.lastEnd = standsStill ? 0ms : 9400ms;
  });
  needs({"waits_for_gpu"}, 2, [](Scene& s, bool given) {
    s.make({0}, onGpu());
    waitForGpu(s, 1).blockedOn = given ? BlockedOn::Gpu : BlockedOn::None;
  });
  needs({"gpu_work"}, 2, [](Scene& s, bool oneWait) {
    s.make({0}, onGpu());
    waitForGpu(s, 1).blockedFor = oneWait ? 2s : 0s;
  });
  needs({"cuda_silent", "check_the_driver"}, 3, [](Scene& s, bool given) {
    launchAll(s, Reach::Unknown);
    s.status(1).gpu.silence = given ? 2s : 0s;
  });
  Scene scene(3);
  launchAll(scene, Reach::NotYet);
  EXPECT_EQ(verdictOn(scene), R"(gpu[1]["host1"])");
  scene.status(0).queue[0].reach = scene.status(2).queue[0].reach = Reach::NotYet;
  EXPECT_EQ(verdictOn(scene), "unknown[][]");
}

TEST(Gpus, AllInsideOneCall) {
  needs({"all_inside", "check_the_links"}, 3,
        [](Scene& s, bool given) { launchAll(s, given ? Reach::Inside : Reach::Reached); });
  needs({"hardware"}, 3, [](Scene& s, bool given) {
    launchAll(s, Reach::Inside);
    s.status(2).gpu.health.facts.resize(given ? 1 : 0);
  });
  Scene scene(3);
  launchAll(scene, Reach::Inside);
  scene.status(1).gpu.health.facts = {{Blame::Unknown, "its clocks have been slowed"}};
  EXPECT_EQ(verdictOn(scene), "network[][]");
  scene.status(2).gpu.health.facts = {{Blame::Network, "a port has gone down"}};
  EXPECT_EQ(verdictOn(scene), R"(network[2]["host2"])");
}

TEST(Gpus, OneThatHasFailed) {
  const auto fail = [](Scene& s, Blame blame) {
    launchAll(s, Reach::Unknown);
    s.status(1).gpu.health.fault = {710, "an assert", blame};
  };
  needs({"gpu_failed", "cuda_error"}, 2, [&](Scene& s, bool given) {
    given ? fail(s, Blame::Program) : launchAll(s, Reach::Unknown);
  });
  needs({"cuda_error"}, 2, [](Scene& s, bool hasLeft) {  // Else it can still make a CPU call.
    s.make({0}, makeCall(Op::Barrier, {}));
    s.status(1).gpu.health.fault.emplace();
    hasLeft ? s.leave(1) : void();
  });
  needs({"find_the_failed_kernel"}, 2,
        [&](Scene& s, bool given) { fail(s, given ? Blame::Program : Blame::Gpu); });
  needs({"test_the_gpu"}, 2, [&](Scene& s, bool hasXid) {
    fail(s, Blame::Program);
    s.status(1).gpu.health.facts.resize(hasXid ? 1 : 0, {Blame::Gpu, "Xid 48"});
  });
  needs({"fault_between"}, 2, [&](Scene& s, bool hadCalls) {
    fail(s, Blame::Program);
    s.status(1).gpu.lost = hadCalls ? s.status(1).queue : std::vector<Wait>{};
  });
  Scene scene(2);
  launchAll(scene, Reach::Unknown);
  scene.status(0).gpu.health.fault.emplace();
  scene.launch(1, onGpu(makeCall(Op::AllReduce, {4}, 7)), Scene::kDefault, 1);
  scene.lane(1).finished = 2;
  EXPECT_THAT(render(findingIn(scene), 1)->text,
              testing::AllOf(testing::HasSubstr("device_error at call 2"),
                             testing::HasSubstr("train.py:7")));
}

/// Each rank's stream waits for a call that the other has not made.
void cross(Scene& scene, const Call& call, Reach reach) {
  for (const Rank rank : {0, 1}) {
    scene.launch(rank, call, rank == 0 ? Scene::kDefault : Scene::kOther, 1);
    scene.status(rank).queue[0].matched = false;
    scene.status(rank).queue[0].reach = reach;
    waitForGpu(scene, rank);
  }
}

TEST(Gpus, ACycleIsProvenOnlyIfNoKernelOrThreadCanBreakIt) {
  const auto proofWith = [](const std::function<void(Status&)>& change, Op op = Op::AllReduce) {
    Scene scene(2);
    cross(scene, onGpu(makeCall(op, {4}, 1, 0)), Reach::Reached);
    change(scene.status(1));
    const std::optional<Cycle> cycle = diagnoseCycle(scene.stuck());
    return cycle ? std::optional(cycle->proof) : std::nullopt;
  };
  EXPECT_EQ(proofWith([](Status&) {}), Proof::Certain);
  EXPECT_EQ(proofWith([](Status& s) { s.sample->threads[0].stream = kAllStreams; }),
            Proof::Certain);
  EXPECT_EQ(proofWith([](Status& s) { s.sample->threads.push_back({.id = 7}); }),
            Proof::OtherThreads);
  EXPECT_EQ(proofWith([](Status& s) { s.sample->threads[0].stream = 2; }), Proof::Gpu);
  EXPECT_EQ(proofWith([](Status& s) { s.sample->threads[0].blockedFor = 1s; }), Proof::Gpu);
  EXPECT_EQ(proofWith([](Status& s) { s.queue[0].heldStream = {}; }), Proof::Gpu);
  EXPECT_EQ(proofWith([](Status& s) { s.queue[0].reach = Reach::NotYet; }), Proof::Gpu);
  EXPECT_EQ(proofWith([](Status&) {}, Op::Broadcast), Proof::Gpu);
  needs({"thread_behind_gpu"}, 2,
        [](Scene& s, bool given) { cross(s, onGpu(), given ? Reach::Reached : Reach::NotYet); });
}

TEST(Gpus, ARankThatHasLeftTheRoutine) {
  // Each step has a call in the other group, and then one in the default group.
  const auto skip = [](Scene& s, int steps, bool madeLater) {
    Routine routine;
    const Call first = makeCall(Op::AllReduce, {4}, 1);
    for (int step = 0; step < steps; ++step) {
      routine.note(Scene::kOther, first, 0);
      routine.note(Scene::kDefault, makeCall(Op::AllReduce, {4}, 2), 0);
    }
    routine.note(Scene::kOther, first, 0);
    routine.note(Scene::kOther, first, 0);
    madeLater ? routine.note(Scene::kDefault, makeCall(Op::Barrier, {}, 3), 0) : void();
    cross(s, onGpu(), Reach::Reached);
    s.status(1).detours = routine.detours();
  };
  needs({"left_routine", "skipped_call"}, 2,
        [&](Scene& s, bool given) { skip(s, given ? 3 : 1, false); });
  needs({"left_routine"}, 2, [&](Scene& s, bool given) { skip(s, 3, !given); });
  needs({"left_routine"}, 2, [&](Scene& s, bool reached) {
    skip(s, 3, false);
    s.status(1).detours.front().activity = reached ? 0 : s.status(1).queue.front().launch;
  });
  needs({"left_routine"}, 2, [&](Scene& s, bool alone) {
    skip(s, 3, false);
    s.status(0).detours = s.status(1).detours;
    s.status(0).detours.front().lane = alone ? Scene::kDefault : Scene::kOther;
  });
}

}  // namespace
}  // namespace checked_nccl::test::evidence_of_gpus
