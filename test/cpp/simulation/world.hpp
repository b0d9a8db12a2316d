#pragma once

#include <list>
#include <set>

#include "os/threads.hpp"
#include "runtime/process/interpreter.hpp"
#include "simulation/scheduler.hpp"
#include "simulation/simulator.hpp"
#include "transport/link/link.hpp"
#include "transport/link/network.hpp"

namespace checked_nccl::test {

/// What lies between the ranks of one run: their processes' lives, and the links.
class World {
 public:
  struct Pool {
    std::list<std::function<void()>> tasks;
    std::size_t threads = 0;
  };
  /// The real ends of a link, and a model of the connection between them.
  struct Link {
    Outbox<Message> outbox;
    Inbox inbox;
    std::uint64_t connection = 0;  ///< Counts them. What is under way in an earlier one is lost.
    std::uint64_t next = 0;        ///< The number of the connection's next message.
    bool broken = false;
    Time lastDelivery{};
  };
  struct Endpoint {
    const Network::Handlers* handlers = nullptr;  ///< Null while its network is not running.
    const Network::Handlers* network = nullptr;   ///< The same, also after a crash.
    std::set<Rank> linked;                        ///< The ranks that will notice its end.
    std::map<Rank, Link> links;                   ///< By receiver.
    std::set<Rank> knownGone;
    std::array<Pool, Threads::kShares.size()> pools;
    std::size_t voteMessages = 0;
    std::size_t messages = 0;
    std::int64_t programThread = 0;
    std::optional<Time> waitsForGpuSince;
    std::shared_ptr<Tripwire> tripwire;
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

  void cutOff(Rank rank);
  void breakLinks(Rank rank, Time duration);

  /// Calls a handler of the rank's network later, if that is running then.
  void handle(Rank rank, Time when, std::function<void(const Network::Handlers&)> action);
  void link(Rank from, Rank to);
  void send(Rank from, Rank to, const Message& message);
  void countMessage(Rank from) {
    outcome.mostMessages = std::max(outcome.mostMessages, ++at(from).messages);
  }
  bool flushed(Rank rank);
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
  void transmit(Rank from, Rank to);
  void reset(Rank from, Rank to, Time duration);

  static inline World* instance = nullptr;
  const Tap tap_;
  std::vector<Endpoint> endpoints_;
  std::set<std::uint64_t> cutOff_;
  std::optional<std::uint64_t> outage_;
};

}  // namespace checked_nccl::test
