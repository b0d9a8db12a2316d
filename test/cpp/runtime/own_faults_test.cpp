// When the checker itself is in trouble, it says so, and leaves no rank hanging.

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <future>
#include <latch>

#include "runtime/threads.hpp"

namespace checked_nccl::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class OwnFault : public testing::Test {
 protected:
  void TearDown() override { Threads::awaitIdle(30s); }

  /// Rank 0 runs `fault`. Rank 1 waits in another group, and must get the same report.
  static void expectInternalError(const std::string& cause,
                                  const std::function<void(const Member&)>& fault) {
    std::array<std::string, 2> errors;
    std::latch opened(2);
    runJob(2, 1, [&](const Member& member) {
      const Member other{member.rank, member.job, member.job->open({"1", "", "cpu", {0, 1}, 30s})};
      opened.arrive_and_wait();
      errors.at(member.rank == 0 ? 0 : 1) = errorOf([&] {
        member.rank == 0 ? fault(member)
                         : (void)eventually([&] { return other.channel->raiseIfFailed(), false; });
      });
      other.channel->close(std::nullopt);
    });
    EXPECT_THAT(errors,
                testing::Each(AllOf(HasSubstr("checked_nccl: internal_error"), HasSubstr(cause))));
    EXPECT_EQ(errors[1], errors[0]);
  }

  /// Waits for a call that runs `action` when the monitor first looks at it.
  static void onTheMonitor(const Member& member, std::function<void()> action) {
    struct Watched final : FakeCpuCall {
      using FakeCpuCall::FakeCpuCall;
      std::span<const std::byte> future() const override {
        if (!seen.exchange(true)) {
          action();
        }
        return {};
      }
      std::function<void()> action;
      mutable std::atomic<bool> seen = false;
    };
    const auto cpuCall = std::make_shared<Watched>([] {});
    cpuCall->action = std::move(action);
    member.submit(makeCall(Op::AllReduce, {1}), cpuCall);
    member.channel->cpu().wait(*cpuCall);
  }
};

TEST_F(OwnFault, AnExceptionOnTheMonitorFailsEveryGroup) {
  expectInternalError("planted", [](const Member& member) {
    onTheMonitor(member, [] { throw std::out_of_range("planted"); });
  });
}

TEST_F(OwnFault, TheMonitorMayNotTakeTheGil) {
  expectInternalError("isMonitor",
                      [](const Member& member) { onTheMonitor(member, assertMayBlock); });
}

TEST_F(OwnFault, AnInvariantThatBreaksOnTheProgramsThreadIsAReport) {
  expectInternalError("broke at lane.cpp",
                      [](const Member& member) { member.job->open({"2", "", "cpu", {1}}); });
}

TEST_F(OwnFault, AMessageOverTheCapIsReportedAndNotTakenForAFrozenRank) {
  expectInternalError("bytes long", [](const Member& member) {
    Call call = makeCall(Op::Send, {1}, 1, 1);
    call.options.label.assign(17 << 20, 'x');
    member.run(call);
  });
}

TEST_F(OwnFault, ACallThatHasVotedAndCannotBeKeptDoesNotBlockTheRest) {
  struct Failing final : InlineCall {
    bool launch() noexcept override { return false; }
    CpuCallPtr keep() override { throw std::bad_alloc(); }
  };
  expectInternalError("bad_alloc", [](const Member& member) {
    Failing inlineCall;
    member.channel->cpu().submit(shared(makeCall(Op::AllReduce, {1})), inlineCall, false,
                                 std::nullopt);
  });
}

// The ranks share this process, so either may notice.
TEST_F(OwnFault, AnExceptionOnAWorkerFailsEveryGroup) {
  expectInternalError("planted", [](const Member& member) {
    Threads::run(Task::Output, [] { throw std::out_of_range("planted"); });
    eventually([&] { return member.channel->raiseIfFailed(), false; });
  });
}

/// No thread can be started while it lives.
class ThreadLimit {
 public:
  ThreadLimit() {
    pthread_attr_t huge;
    ::pthread_getattr_default_np(&before_);
    ::pthread_attr_init(&huge);
    ::pthread_attr_setstacksize(&huge, std::size_t{1} << 60U);
    ::pthread_setattr_default_np(&huge);
  }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { ::pthread_setattr_default_np(&before_); }

 private:
  pthread_attr_t before_{};
};

TEST_F(OwnFault, ALackOfThreadsOnlyQueuesTasks) {
  std::latch opened(2);
  std::optional<ThreadLimit> limit;
  std::promise<void> released;
  const std::shared_future<void> done = released.get_future();
  std::atomic<int> ran = 0;
  runJob(2, 2, [&](const Member& member) {
    opened.arrive_and_wait();
    if (member.rank == 0) {
      limit.emplace();
      for (int i = 0; i < 100; ++i) {
        Threads::run(Task::Wait, [&] { done.wait(), ++ran; });
      }
    }
    for (int call = 0; call < 5; ++call) {
      std::this_thread::sleep_for(50ms * member.rank);
      const CpuCallPtr cpuCall = member.start(makeCall(Op::AllReduce, {1}));
      EXPECT_TRUE(eventually([&] { return cpuCall->stage() == CpuCall::Stage::Succeeded; }));
    }
  });
  released.set_value();
  EXPECT_TRUE(eventually([&] { return ran == 100; }));
}

TEST_F(OwnFault, AJobThatCannotStartItsThreadsFailsAtOnce) {
  const ThreadLimit limit;
  EXPECT_THROW(Job::start(0, {}), std::runtime_error);
}

TEST_F(OwnFault, AJobThatIsOverRefusesANewGroup) {
  runJob(1, 1, [](const Member& member) {
    member.channel->close(std::nullopt);
    EXPECT_THAT(errorOf([&] { member.job->open({"1", "", "cpu", {0}}); }),
                HasSubstr("have all been destroyed"));
  });
}

/// As an error from Python does, its last copy waits for a thread that wants the job's lock.
struct NeedsTheGil : std::runtime_error {
  NeedsTheGil(const std::shared_ptr<Job>& job, std::promise<bool>& gotIt)
      : runtime_error("from Python"), last(nullptr, [job, &gotIt](void*) {
          const auto locked = std::make_shared<std::promise<void>>();
          std::thread([job, locked] {
            job->stats();
            locked->set_value();
          }).detach();
          gotIt.set_value(locked->get_future().wait_for(10s) == std::future_status::ready);
        }) {}
  std::shared_ptr<void> last;
};

TEST_F(OwnFault, AnErrorThatAReportReplacesIsDroppedWithoutTheLock) {
  for (const bool onGpu : {false, true}) {
    std::promise<bool> gotIt;
    std::latch left(1);
    runJob(
        2, 2,
        [&](const Member& member) {
          if (member.rank == 1) {
            member.channel->close(Raised{"an exception"});
            left.count_down();
            return;
          }
          left.wait();
          const auto launch = [&] { throw NeedsTheGil(member.job, gotIt); };
          const Call call = makeCall(Op::AllReduce, {1});
          EXPECT_THAT(errorOf([&] {
                        onGpu ? member.launchOnGpu(call, launch, Hold::ForBoard)
                              : (void)member.channel->cpu().wait(*member.start(call, launch));
                      }),
                      HasSubstr("rank 1 raised an exception"));
        },
        under(LaunchPolicy::Watch));
    std::future<bool> result = gotIt.get_future();
    ASSERT_EQ(result.wait_for(30s), std::future_status::ready);
    EXPECT_TRUE(result.get()) << "on a GPU: " << onGpu;
  }
}

TEST_F(OwnFault, AFullStderrDoesNotStopTheRelayOfVotes) {
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  const std::string filling(static_cast<std::size_t>(::fcntl(pipe[1], F_GETPIPE_SZ)), ' ');
  ASSERT_EQ(::write(pipe[1], filling.data(), filling.size()), filling.size());
  const int before = ::dup(STDERR_FILENO);
  ::dup2(pipe[1], STDERR_FILENO);
  std::string printed;
  const auto program = [&](const Member& member) {
    if (member.rank == 0) {
      member.run(makeCall(Op::AllReduce, {1}));
      return;
    }
    // The call must come after rank 0's notice, which is due once the two have talked for a while.
    std::this_thread::sleep_for(3s);
    const CpuCallPtr cpuCall = member.start(makeCall(Op::AllReduce, {1}));
    EXPECT_TRUE(member.channel->cpu().wait(*cpuCall, 10s));
    ::fcntl(pipe[0], F_SETFL, O_NONBLOCK);
    EXPECT_TRUE(eventually([&] {
      std::array<char, 65536> bytes{};
      printed.append(bytes.data(), static_cast<std::size_t>(
                                       std::max(::read(pipe[0], bytes.data(), bytes.size()), 0L)));
      return printed.find("notice: stall") != std::string::npos;
    }));
  };
  runJob(2, 2, program, {.stall = 100ms});
  ::dup2(before, STDERR_FILENO);
  for (const int descriptor : {before, pipe[0], pipe[1]}) {
    ::close(descriptor);
  }
}

}  // namespace

}  // namespace checked_nccl::test
