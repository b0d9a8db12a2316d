// What a rendezvous costs, with real sockets and a thread for each rank: rendezvous [LARGEST]

#include <sys/resource.h>

#include <iostream>

#include "transport/gathering.hpp"

int main(int count, char** arguments) {
  using namespace checked_nccl;
  using namespace checked_nccl::test;
  constexpr Rank kPerHost = 8;
  const Rank largest = count > 1 ? std::stoi(arguments[1]) : 1024;
  rlimit files{};  // Each rank needs about eight.
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  std::cout << "| ranks | most store bytes of any rank | all store bytes "
               "| most socket bytes sent by any rank |\n|---|---|---|---|\n";
  for (Rank size = 4; size <= largest; size *= 4) {
    Gathering gathering(size, kPerHost, std::chrono::seconds(1));
    gathering.meetAll(firstRanks(size));
    std::size_t sent = 0;
    for (const auto& rank : gathering.ranks) {
      if (!rank.error.empty()) {
        std::cerr << rank.error << "\n";
        return 1;
      }
      sent = std::max(sent, rank.network.footprint().deliveredBytes);
    }
    std::cout << "| " << size << " | " << gathering.store.mostBytes() << " | "
              << gathering.store.allBytes() << " | " << sent << " |\n";
  }
}
