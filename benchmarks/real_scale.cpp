// Real jobs, with a thread for each rank, over real sockets and shared memory.

#include <iostream>
#include <latch>
#include <numeric>
#include <thread>

#include "calls.hpp"
#include "memory_store.hpp"
#include "runtime/job/job.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

void printReal(Rank size) {
  constexpr std::size_t kCalls = 200;
  Ranks members(static_cast<std::size_t>(size));
  std::iota(members.begin(), members.end(), 0);
  MemoryStore store;
  std::mutex mutex;
  Network::Footprint most;
  Time faultAt = kForever;
  Time lastRaise{};
  std::latch counted(size);
  std::latch raised(size);
  const auto rank = [&](Rank self) {
    const auto job = Job::start(self, {.hostLabel = cat(self / 8)});
    job->meet(store, members, 60s);
    const auto channel = job->open({"0", "", "cpu", members, 60s});
    for (std::size_t i = 0; i < kCalls; ++i) {
      channel->runBlocking(shared(makeCall(Op::AllReduce, {4})), [] {});
    }
    const Network::Footprint own = job->footprint();
    counted.arrive_and_wait();
    const Time start = monotonicNow();
    try {
      channel->runBlocking(shared(makeCall(Op::AllReduce, {self == size / 2 + 1 ? 3 : 4})), [] {});
    } catch (const ReportError&) {
      const std::scoped_lock lock(mutex);
      most = {std::max(most.voteMessages, own.voteMessages),
              std::max(most.connections, own.connections)};
      faultAt = std::min(faultAt, start);
      lastRaise = monotonicNow();
    }
    raised.arrive_and_wait();
    channel->close(std::nullopt);
  };
  {
    std::vector<std::jthread> threads;
    std::ranges::for_each(members, [&](Rank self) { threads.emplace_back(rank, self); });
  }
  std::cout << "| " << size << " | " << most.voteMessages / kCalls << " | " << most.connections
            << " | " << seconds(lastRaise - faultAt) << " |\n";
}

}  // namespace

}  // namespace checked_nccl::test

int main() {
  std::cout << "| ranks | messages a call | connections | another shape |\n|---|---|---|---|\n";
  for (const int size : {16, 64, 256}) {
    checked_nccl::test::printReal(size);
  }
}
