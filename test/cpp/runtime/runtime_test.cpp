// Launching, waiting, aborting and leaving, on real threads.

#include <atomic>
#include <barrier>
#include <future>
#include <latch>

#include "runtime/threads.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class Runtime : public testing::TestWithParam<int> {
 protected:
  void TearDown() override { Threads::awaitIdle(30s); }
};
INSTANTIATE_TEST_SUITE_P(Hosts, Runtime, testing::Values(1, 2, 4));

TEST_P(Runtime, LaunchesInCallOrderUnderEveryPolicy) {
  const auto program = [](const Member& member) {
    constexpr int kCalls = 600;
    std::atomic<int> launched = 0;
    std::vector<CpuCallPtr> cpuCalls;
    for (int i = 0; i < kCalls; ++i) {
      const auto launch = [&launched, i] { EXPECT_EQ(launched++, i); };
      if ((i / 100 + member.rank) % 3 ==
          0) {  // Its own thread launches it, behind any that are deferred.
        member.launchOnGpu(makeCall(Op::AllReduce, {i}), launch, Hold::Briefly);
      } else {
        cpuCalls.push_back(member.start(makeCall(Op::AllReduce, {i}), launch));
      }
    }
    for (const CpuCallPtr& cpuCall : cpuCalls) {
      member.channel->cpu().wait(*cpuCall);
    }
    EXPECT_EQ(launched, kCalls);
  };
  for (const LaunchPolicy policy : {LaunchPolicy::Defer, LaunchPolicy::Gate, LaunchPolicy::Watch}) {
    runJob(4, GetParam(), program, under(policy));
  }
}

TEST_P(Runtime, EveryRankGetsOneReportAndNoneLaunches) {
  std::mutex mutex;
  std::set<std::string> errors;
  runJob(4, GetParam(), [&](const Member& member) {
    const CpuCallPtr healthy = member.start(makeCall(Op::AllReduce, {1}));
    const std::string error = errorOf([&] {
      member.channel->cpu().wait(*member.start(makeCall(Op::AllReduce, {member.rank == 2 ? 3 : 4}),
                                               [] { ADD_FAILURE() << "launched"; }));
    });
    EXPECT_TRUE(member.channel->cpu().wait(*healthy));
    EXPECT_EQ(errorOf([&] { member.run(makeCall(Op::Barrier, {})); }), error);
    const std::scoped_lock lock(mutex);
    errors.insert(error);
  });
  EXPECT_THAT(errors,
              testing::ElementsAre(HasSubstr("call 2 of group \"default\": rank 2 differs")));
}

TEST_P(Runtime, AGateGivesWayAndThenTheLastRankHoldsBack) {
  std::promise<void> launchedAhead;
  std::promise<void> aborted;
  std::latch judged(2);
  runJob(2, GetParam(), [&](const Member& member) {
    const auto pass = [&](std::int64_t size, const std::function<void()>& launch) {
      member.launchOnGpu(makeCall(Op::AllReduce, {size}), launch, Hold::Briefly);
    };
    if (member.rank == 0) {
      member.channel->setHooks({.abort = [&] { aborted.set_value(); }});
      pass(1, [] {});
      pass(2, [&] { launchedAhead.set_value(); });
    } else {
      EXPECT_EQ(launchedAhead.get_future().wait_for(30s), std::future_status::ready);
      pass(1, [] {});
      EXPECT_THAT(errorOf([&] { pass(3, [] { ADD_FAILURE() << "launched"; }); }),
                  HasSubstr("mismatch at call 2"));
    }
    judged.arrive_and_wait();
    EXPECT_THAT(errorOf([&] { pass(1, [] { ADD_FAILURE() << "launched"; }); }),
                HasSubstr("mismatch at call 2"));
  });
  EXPECT_EQ(aborted.get_future().wait_for(30s), std::future_status::ready);
}

TEST(NewGroup, OneRankHoldsBackUnderWatchEvenIfTheBoardComesAfterTheCall) {
  constexpr int kGroups = 10;
  std::barrier step(2);
  std::array<std::atomic<int>, kGroups> launches{};
  runJob(2, 1, [&](const Member& member) {
    for (std::atomic<int>& launched : launches) {
      step.arrive_and_wait();
      std::this_thread::sleep_for(member.rank == 0 ? 10ms : 0ms);  // Rank 0 makes the board.
      const Member fresh{member.rank, member.job, member.job->open({"1", "", "cuda", {0, 1}, 30s})};
      const std::string error = errorOf([&] {
        fresh.launchOnGpu(
            makeCall(Op::AllReduce, {member.rank + 1}), [&] { ++launched; }, Hold::ForBoard);
        ASSERT_TRUE(eventually([&] { return fresh.channel->hasFailed(); }));
        fresh.channel->raiseIfFailed();
      });
      EXPECT_THAT(error, HasSubstr("mismatch at call 1"));
      step.arrive_and_wait();
      fresh.channel->close(std::nullopt);
    }
  });
  EXPECT_THAT(launches, testing::Each(testing::Le(1)));
}

TEST(Abort, WaitsForEveryMemberOfALargeGroupThatHasLaunched) {
  constexpr int kSize = 12;
  std::latch launched(kSize - 1);
  std::atomic<int> told = 0;
  std::latch finished(kSize);
  runJob(kSize, 1,
         [&](const Member& member) {
           Member gpu = member;
           gpu.channel =
               member.job->open({"0", "default_pg", "cuda", member.channel->members(), 30s});
           std::promise<void> aborted;
           gpu.channel->setHooks({.abort = [&] {
             EXPECT_EQ(told, kSize - 1);
             aborted.set_value();
           }});
           const auto call = [&](std::int64_t size) {
             return errorOf(
                 [&] { gpu.launchOnGpu(makeCall(Op::AllReduce, {size}), [] {}, Hold::ForBoard); });
           };
           if (member.rank == 1) {
             launched.wait();
             EXPECT_THAT(call(2), HasSubstr("rank 1 differs"));
           } else {
             call(1);
             launched.count_down();
             std::this_thread::sleep_for(member.rank == kSize - 1 ? 1500ms : 0ms);
             for (++told; call(1) == "no error";) {
               std::this_thread::sleep_for(50ms);
             }
             EXPECT_EQ(aborted.get_future().wait_for(30s), std::future_status::ready);
           }
           finished.arrive_and_wait();
           gpu.channel->close(std::nullopt);
         },
         {.exitAfter = {}});
}

TEST(Abort, OfARankWhoseBatchWasOpenAtTheFailureWaitsForThePeers) {
  std::latch launched(2);
  std::atomic<bool> peerHasError = false;
  std::promise<bool> aborted;
  std::latch finished(3);
  const auto program = [&](const Member& member) {
    const auto gpu = member.job->open({"0", "default_pg", "cuda", {0, 1, 2}, 30s});
    const auto call = [&](std::int64_t size, const GpuLaunch& result) {
      gpu->gpu().launch(shared(makeCall(Op::AllReduce, {size})),
                        [&](const GpuTicket&) { return result; }, Hold::ForBoard, {});
    };
    const auto stuck = [](const GpuTicket&) { return GpuLaunch{std::make_shared<Stuck>()}; };
    if (member.rank == 2) {
      launched.wait();
      EXPECT_THROW(call(2, {}), ReportError);
    } else {
      call(1, member.rank == 0 ? GpuLaunch{.form = GpuLaunch::Form::Batched} : stuck({}));
      launched.count_down();
      EXPECT_TRUE(eventually([&] { return gpu->hasFailed(); }));
      std::this_thread::sleep_for(member.rank == 0 ? 300ms : 1500ms);  // Leaves room for a fault.
    }
    if (member.rank == 0) {
      gpu->setHooks({.abort = [&] { aborted.set_value(peerHasError); }});
      EXPECT_THROW(gpu->gpu().endBatch(stuck), ReportError);
    } else if (member.rank == 1) {
      peerHasError = true;
      EXPECT_THROW(gpu->raiseIfFailed(), ReportError);
    }
    finished.arrive_and_wait();
    gpu->close(Raised{"an exception"});
  };
  runJob(3, 1, program, {.exitAfter = {}});
  std::future<bool> inTime = aborted.get_future();
  ASSERT_EQ(inTime.wait_for(30s), std::future_status::ready);
  EXPECT_TRUE(inTime.get());
}

TEST_P(Runtime, ARecvThatIsMatchedDuringAGpuLaunchIsLaunchedWithoutAnotherCall) {
  std::latch launching(1);
  std::latch sent(1);
  std::atomic<bool> received = false;
  runJob(2, GetParam(), [&](const Member& member) {
    if (member.rank == 0) {
      member.start(makeCall(Op::Recv, {1}, 1, 1), [&] { received = true; });
      member.launchOnGpu(
          makeCall(Op::AllReduce, {1}),
          [&] {
            launching.count_down();
            sent.wait();
          },
          Hold::UntilAgreed);
    } else {
      member.launchOnGpu(makeCall(Op::AllReduce, {1}), [] {}, Hold::UntilAgreed);
      launching.wait();
      member.run(makeCall(Op::Send, {1}, 1, 0));
      sent.count_down();
    }
    EXPECT_TRUE(eventually([&] { return received.load(); }));
  });
}

TEST_P(Runtime, ThreadsExchangeMessagesBesideCollectives) {
  runJob(2, GetParam(), [](const Member& member) {
    std::atomic<int> launched = 0;
    const auto repeat = [&](const Call& call) {
      for (int i = 0; i < 200; ++i) {
        member.channel->cpu().wait(*member.start(call, [&] { ++launched; }));
      }
    };
    {
      const std::jthread sender(repeat, makeCall(Op::Send, {2}, 1, 1 - member.rank));
      const std::jthread receiver(repeat, makeCall(Op::Recv, {2}));
      repeat(makeCall(Op::AllReduce, {2}));
    }
    EXPECT_EQ(launched, 600);
  });
}

TEST_P(Runtime, ARankThatLeavesFinishesItsCallsAndSkipsTheRest) {
  runJob(3, GetParam(), [](const Member& member) {
    if (member.rank == 0) {
      member.start(makeCall(Op::AllReduce, {1}));
      return;
    }
    std::this_thread::sleep_for(300ms);
    member.run(makeCall(Op::AllReduce, {1}));
    EXPECT_THAT(errorOf([&] { member.run(makeCall(Op::AllReduce, {1})); }),
                HasSubstr("skipped at call 2 of group \"default\": rank 0 left"));
  });
}

TEST_P(Runtime, ACallThatOnlyOneRanksBackendRefusesFailsTheOthers) {
  runJob(2, GetParam(), [](const Member& member) {
    const Call call = makeCall(Op::AllReduce, {1});
    CpuCallPtr cpuCall = std::make_shared<FakeCpuCall>([] {}, kForever);
    if (member.rank == 1) {
      cpuCall = member.start(call, [] { throw std::runtime_error("no memory"); });
    } else {
      member.submit(call, cpuCall);
    }
    EXPECT_THAT(errorOf([&] { member.channel->cpu().wait(*cpuCall); }), HasSubstr("no memory"));
  });
}

TEST(LongOperation, IsNoTimeoutWhileEveryRankIsInIt) {
  runJob(2, 1, [](const Member& member) {
    const auto cpuCall = std::make_shared<FakeCpuCall>([] {}, 3s);
    member.submit(makeCall(Op::AllReduce, {1}), cpuCall, 1s);
    EXPECT_TRUE(member.channel->cpu().wait(*cpuCall));
  });
}

TEST_P(Runtime, RanksThatChooseDifferentDevicesGetAMismatch) {
  runJob(3, GetParam(), [](const Member& member) {
    const auto gpu = member.job->open({"0", "default_pg", "cuda", {0, 1, 2}, 2s});
    member.channel->setTimeout(2s);
    Call call = makeCall(Op::AllReduce, {1});
    call.device = member.rank == 1 ? "cpu" : "cuda";
    EXPECT_THAT(errorOf([&] {
                  member.rank == 1 ? member.run(call) : gpu->runBlocking(shared(call), [] {});
                }),
                HasSubstr("rank 1 differs in device"));
    gpu->close(std::nullopt);
  });
}

TEST(RuntimeDeathTest, AProgramThatIsBlockedBehindItsLaunchIsEnded) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [](const Member& member) {
    errorOf([&] {
      const auto blockOnTheGpu = [] { std::this_thread::sleep_for(60s); };
      member.launchOnGpu(makeCall(Op::AllReduce, {member.rank}), blockOnTheGpu, Hold::ForBoard);
    });
  };
  EXPECT_EXIT(runJob(2, 2, program, {.exitAfter = 200ms}), testing::ExitedWithCode(70),
              "differ in shape.*Ending it with status 70");
}

}  // namespace
}  // namespace checked_nccl::test
