// The protocol at 16 to 16,384 simulated ranks: scale [LARGEST]

#include "simulation/scale.hpp"

#include <iostream>

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

void printSimulated(Rank size) {
  constexpr std::size_t kCalls = 3;
  const Outcome one = simulateAgreement(largeJob(size, 1));
  const Outcome more = simulateAgreement(largeJob(size, 1 + kCalls));
  // A call of the simulated backend takes one hop of its own.
  std::cout << "| " << size << " | " << (more.lastLaunch - one.lastLaunch) / kCalls / kHop - 1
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
    bytes = std::holds_alternative<Answer>(message) && bytes.empty() ? encode(message) : bytes;
  });
  constexpr int kTimes = 5000;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < kTimes; ++i) {
    std::ignore = decode(bytes).value();
  }
  std::cout << "\nOne answer with its history is " << bytes.size() << " bytes, and takes "
            << (std::chrono::steady_clock::now() - start) / 1.0us / kTimes << " us to decode.\n";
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
  for (int size = 16; size <= largest; size *= 4) {
    printSimulated(size);
  }
  std::cout << "\nMessages for each predicted call\n";
  for (int size = 16; size <= std::min(largest, 1024); size *= 4) {  // It takes hundreds of calls.
    std::cout << size << " ranks: " << messagesPerPredictedCall(size) << '\n' << std::flush;
  }
  printAnswerCost();
}
