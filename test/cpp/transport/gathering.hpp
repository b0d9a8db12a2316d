#pragma once

#include <atomic>
#include <deque>
#include <latch>
#include <numeric>
#include <thread>

#include "memory_store.hpp"

namespace checked_nccl::test {

inline Ranks firstRanks(Rank count) {
  Ranks ranks(static_cast<std::size_t>(count));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Ranks that meet as threads, each with a real Network.
struct Gathering {
  struct Attendee {
    Attendee(Rank rank, std::uint64_t host, Time tick)
        : network(rank, host, tick,
                  {.message = [this](Rank, const Message&) { ++messages; },
                   .board = [](Id, const std::shared_ptr<void>&, std::size_t) {},
                   .gone = [this](Rank, bool) { ++alarms; },
                   .woken = [] {},
                   .tick = [] {},
                   .lost = [this](const std::string&) { ++alarms; }}) {}

    std::atomic<int> messages = 0;
    std::atomic<int> alarms = 0;  ///< Deaths and losses.
    Network network;
    Rendezvous rendezvous;
    std::string error;
  };

  Gathering(Rank size, Rank perHost, Time tick = std::chrono::milliseconds(50)) {
    for (Rank rank = 0; rank < size; ++rank) {
      ranks.emplace_back(rank, rank / perHost, tick);
    }
  }

  Attendee& operator[](Rank rank) { return ranks[static_cast<std::size_t>(rank)]; }

  /// Runs `part` for each member, with a request that has about as many settings as a real one.
  void run(const Ranks& members,
           const std::function<Rendezvous(RendezvousRequest&, Network*)>& part) {
    // The store tells ranks apart by their threads' ids, which ended threads would hand on.
    std::latch ended(std::ssize(members));
    std::vector<std::jthread> threads;
    for (const Rank rank : members) {
      threads.emplace_back([&, rank] {
        RendezvousRequest request{.members = members,
                                  .self = rank,
                                  .shared = {{"CHECKED_NCCL", "1"},
                                             {"CHECKED_NCCL_CALLSITES", "warn"},
                                             {"CHECKED_NCCL_LAUNCH", "defer"},
                                             {"CHECKED_NCCL_VALUES", "off"}},
                                  .stall = kForever,
                                  .timeout = std::chrono::seconds(120),
                                  .checkInterrupt = [] {}};
        Attendee& own = (*this)[rank];
        try {
          own.rendezvous = part(request, &own.network);
        } catch (const std::exception& error) {
          own.error = error.what();
        }
        ended.arrive_and_wait();
      });
    }
  }

  void meetAll(const Ranks& members) {
    run(members, [&](auto& request, Network* network) { return meet(store, request, network); });
  }

  MemoryStore store;
  std::deque<Attendee> ranks;
};

}  // namespace checked_nccl::test
