#pragma once

// Whole jobs with a thread for each rank, over real sockets and shared memory.

#include <gmock/gmock.h>

#include <numeric>
#include <thread>

#include "calls.hpp"
#include "core/base/text.hpp"
#include "eventually.hpp"
#include "memory_store.hpp"
#include "os/threads.hpp"
#include "runtime/job/job.hpp"

namespace checked_nccl::test {

using namespace std::chrono_literals;

/// An inner operation that ends on another thread, some time after its launch.
class FakeCpuCall : public CpuCall {
 public:
  explicit FakeCpuCall(std::function<void()> onLaunch, Time duration = {})
      : onLaunch_(std::move(onLaunch)), duration_(duration) {}
  void launch(Rank /*sender*/, Done done) override {
    onLaunch_();
    if (duration_ != kForever) {
      Threads::run(Task::Callback, [done = std::move(done), duration = duration_] {
        std::this_thread::sleep_for(duration);
        done(nullptr);
      });
    }
  }
  bool settle(const std::exception_ptr& /*error*/, bool /*mayBlock*/) override { return true; }
  std::span<const std::byte> future() const override { return {}; }

 private:
  std::function<void()> onLaunch_;
  Time duration_;
};

struct Member {
  Rank rank;
  std::shared_ptr<Job> job;
  std::shared_ptr<Channel> channel;

  CpuCallPtr submit(Call call, CpuCallPtr cpuCall, std::optional<Time> timeout = {}) const {
    struct Kept final : InlineCall {
      bool launch() noexcept override { return false; }
      CpuCallPtr keep() override { return cpuCall; }
      CpuCallPtr cpuCall;
    } inlineCall;
    inlineCall.cpuCall = std::move(cpuCall);
    return channel->cpu().submit(shared(std::move(call)), inlineCall, false, timeout);
  }
  CpuCallPtr start(Call call, std::function<void()> onLaunch = [] {}) const {
    return submit(std::move(call), std::make_shared<FakeCpuCall>(std::move(onLaunch)));
  }
  void launchOnGpu(Call call, const std::function<void()>& launch, Hold hold) const {
    const auto untracked = [&](const GpuTicket&) {
      launch();
      return GpuLaunch{};
    };
    channel->gpu().launch(shared(std::move(call)), untracked, hold, std::nullopt);
  }
  void run(Call call) const { channel->cpu().wait(*start(std::move(call))); }
};

inline std::string errorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

inline void runJob(int size, int hosts, const std::function<void(const Member&)>& program,
                   const Settings& settings = {}) {
  MemoryStore store;
  Ranks members(static_cast<std::size_t>(size));
  std::iota(members.begin(), members.end(), 0);
  std::vector<std::jthread> threads;
  for (const Rank rank : members) {
    threads.emplace_back([&, rank] {
      Settings own = settings;
      own.hostLabel = cat(rank % hosts);
      const auto job = Job::start(rank, own);
      job->meet(store, members, 30s);
      const Member member{rank, job, job->open({"0", "default_pg", "cpu", members, 30s})};
      EXPECT_NO_THROW(program(member));
      member.channel->close(std::nullopt);
    });
  }
}

inline Settings under(LaunchPolicy launch) { return {.policy = {launch}, .launchIsSet = true}; }

/// GPU work that never ends.
struct Stuck final : GpuProgress {
  State poll() override { return State::Pending; }
};

}  // namespace checked_nccl::test
