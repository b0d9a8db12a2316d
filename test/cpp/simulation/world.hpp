#pragma once

#include <set>

#include "simulation/scheduler.hpp"
#include "simulation/simulator.hpp"
#include "transport/link/network.hpp"

namespace checked_nccl::test {

/// What lies between the ranks of one run: their processes' lives, and the links.
class World {
 public:
  struct Endpoint {
    const Network::Handlers* handlers = nullptr;  ///< Null while its network is not running.
    const Network::Handlers* network = nullptr;   ///< The same, also after a crash.
    std::set<Rank> linked;                        ///< The ranks that will notice its end.
    std::map<Rank, Time> lastDelivery;            ///< By receiver.
    std::size_t voteMessages = 0;
    std::size_t messages = 0;
    std::int64_t programThread = 0;
    bool ended = false;
    bool crashed = false;  ///< It ended without closing its groups.
  };

  static World& current() { return *instance; }

  World(const Scenario& given, std::uint64_t seed, Tap tap);
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() { instance = nullptr; }

  Endpoint& at(Rank rank) { return endpoints_[static_cast<std::size_t>(rank)]; }
  std::uint64_t hostOf(Rank rank) const { return scenario.hosts[static_cast<std::size_t>(rank)]; }
  bool connected(Rank a, Rank b) const {
    return hostOf(a) == hostOf(b) || (!cutOff_.contains(hostOf(a)) && !cutOff_.contains(hostOf(b)));
  }
  bool controlConnected(Rank a, Rank b) const { return connected(a, b) && !inOutage(a, b); }

  void cutOff(Rank rank) { cutOff_.insert(hostOf(rank)); }
  void breakLinks(Rank rank, Time duration);

  /// Calls a handler of the rank's network later, if that is running then.
  void handle(Rank rank, Time when, std::function<void(const Network::Handlers&)> action);
  void link(Rank from, Rank to);
  void send(Rank from, Rank to, const Message& message);
  void countMessage(Rank from) {
    outcome.mostMessages = std::max(outcome.mostMessages, ++at(from).messages);
  }
  void closeSockets(Rank rank);

  /// The process is gone, however that came about.
  void end(Rank rank);
  void print(const std::string& text);
  void violate(const std::string& what);

  /// The outcome is final, and the ranks run on only to free their memory.
  bool over = false;
  const Scenario& scenario;
  Scheduler scheduler;
  Outcome outcome;
  std::function<void()> onEnd;

 private:
  bool inOutage(Rank a, Rank b) const { return (hostOf(a) == outage_) != (hostOf(b) == outage_); }
  void tellOfEnd(Rank gone, Rank other);

  static inline World* instance = nullptr;
  const Tap tap_;
  std::vector<Endpoint> endpoints_;
  std::set<std::uint64_t> cutOff_;
  std::optional<std::uint64_t> outage_;
  std::set<std::pair<Rank, Rank>> lossy_;  ///< Sender and receiver.
};

}  // namespace checked_nccl::test
