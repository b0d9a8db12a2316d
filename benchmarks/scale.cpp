// The protocol at 64 to 16,384 simulated ranks, and the simulation beside real jobs: scale
// [LARGEST]

#include "simulation/scale.hpp"

#include <iomanip>
#include <iostream>
#include <latch>
#include <numeric>
#include <thread>

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "memory_store.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

double inSeconds(Time time) { return std::chrono::duration<double>(time).count(); }

void printSimulated(Rank size) {
  constexpr std::size_t kCalls = 3;
  const Outcome one = simulateAgreement(largeJob(size, 1));
  const Outcome more = simulateAgreement(largeJob(size, 1 + kCalls));
  // A call of the simulated backend takes one hop of its own.
  std::cout << "| " << size << " | " << (more.lastMatch - one.lastMatch) / kCalls / kHop - 1
            << " | " << more.mostVoteMessages / (1 + kCalls) << " | " << more.mostPeers << " | "
            << std::flush;
  std::size_t peers = 0;
  long lines = 0;
  for (const Step& step : {otherShape(), Step{Step::Type::Exit}, Step{Step::Type::Die}}) {
    const Outcome outcome = simulateFault(size, size / 2 + 1, step);
    if (outcome.reports.size() != 1 || !outcome.violations.empty()) {
      throw std::runtime_error("the fault did not end in one report");
    }
    peers = std::max(peers, outcome.mostPeers);
    lines = std::max(lines, 1 + std::ranges::count(outcome.reports.begin()->second->text, '\n'));
    std::cout << seconds(outcome.lastRaise) << " | " << std::flush;
  }
  std::cout << peers << " | " << lines << " |\n";
}

/// The simulation takes no time for computing, and an asker must read every rank's answer.
void printAnswerCost() {
  Scenario scenario = largeJob(64, 12);
  scenario.programs[1].back() = otherShape();
  std::string bytes;
  simulate(scenario, 1, [&](const Message& message) {
    bytes = std::holds_alternative<Reply>(message) && bytes.empty() ? encode(message) : bytes;
  });
  constexpr int kTimes = 5000;
  const Time start = monotonicNow();
  for (int i = 0; i < kTimes; ++i) {
    std::ignore = decode(bytes).value();
  }
  std::cout << "\nOne answer with its history is " << bytes.size() << " bytes, and takes "
            << 1e6 * inSeconds(monotonicNow() - start) / kTimes << " us to decode.\n";
}

/// Real jobs, with a thread for each rank, over real sockets and shared memory.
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
      channel->runBlocking(
          self == size / 2 + 1 ? otherShape().call : shared(makeCall(Op::AllReduce, {4})), [] {});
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
  const Outcome simulated = simulateAgreement(largeJob(size, kCalls));
  std::cout << "| " << size << " | " << most.voteMessages / kCalls << " ("
            << simulated.mostVoteMessages / kCalls << ") | " << most.connections << " | "
            << store.mostTransfers() << " | " << std::setprecision(2)
            << inSeconds(lastRaise - faultAt) << " s ("
            << inSeconds(simulateFault(size, size / 2 + 1, otherShape()).lastRaise) << " s) |\n";
}

}  // namespace
}  // namespace checked_nccl::test

int main(int count, char** arguments) {
  using namespace checked_nccl::test;
  const int largest = count > 1 ? std::stoi(arguments[1]) : 16384;
  std::cout
      << "Simulated, with 8 ranks to a host and 100 us for each hop\n\n"
         "| ranks | hops to agree | messages a call | peers | another shape | an exit | a death "
         "| peers in a diagnosis | lines |\n|---|---|---|---|---|---|---|---|---|\n";
  for (int size = 64; size <= largest; size *= 4) {
    printSimulated(size);
  }
  printAnswerCost();
  std::cout
      << "\nReal, with the simulation's figure in brackets\n\n"
         "| ranks | messages a call | connections | store reads and writes | another shape |\n"
         "|---|---|---|---|---|\n";
  for (int size = 16; size <= std::min(largest, 128); size *= 2) {
    printReal(size);
  }
}
