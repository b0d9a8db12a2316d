#include "simulation/world.hpp"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "core/base/ranks.hpp"
#include "core/protocol/wire.hpp"

namespace checked_nccl::test {

World::World(const Scenario& given, std::uint64_t seed, Tap tap)
    : scenario(given),
      scheduler(given.hosts.size(), seed, given.longestDelay, given.hop),
      tap_(std::move(tap)),
      endpoints_(given.hosts.size()) {
  instance = this;
}

void World::handle(Rank rank, Time when, std::function<void(const Network::Handlers&)> action) {
  scheduler.post(rank, when, [this, rank, action = std::move(action)] {
    if (const Network::Handlers* handlers = at(rank).handlers) {
      action(*handlers);
    }
  });
}

/// As the real network does, a receiver learns of a loss when the sender has connected again.
void World::breakLinks(Rank rank, Time duration) {
  outage_ = hostOf(rank);
  scheduler.post(Scheduler::kNoRank, scheduler.now() + duration, [this] {
    outage_.reset();
    for (const auto& [from, to] : std::exchange(lossy_, {})) {
      Time& last = at(from).lastDelivery[to];
      last = std::max(last, scheduler.now() + scheduler.delay());
      if (!scheduler.stopped(from) && connected(from, to)) {
        handle(to, last, [](const auto& handlers) { handlers.lost("messages were lost"); });
      }
    }
  });
}

/// Connecting to a rank that has ended is refused, which is the news of its end.
void World::link(Rank from, Rank to) {
  at(from).linked.insert(to);
  if (at(to).linked.insert(from).second && at(to).handlers == nullptr) {
    tellOfEnd(to, from);
  }
}

/// The news comes by another connection than the rank's messages, and can overtake them.
void World::tellOfEnd(Rank gone, Rank other) {
  if (!over && connected(gone, other)) {
    handle(other, scheduler.now() + scheduler.delay(),
           [gone](const auto& handlers) { handlers.gone(gone); });
  }
}

void World::send(Rank from, Rank to, const Message& message) {
  Endpoint& sender = at(from);
  if (over || sender.handlers == nullptr) {
    return;
  }
  const auto hasBoth = [&](const Group& group) {
    return contains(group.members, from) && contains(group.members, to);
  };
  if (scenario.meetsByGroup && std::ranges::none_of(scenario.groups, hasBoth)) {
    violate(cat("rank ", from, " sent to rank ", to, ", which it has never met"));
  }
  link(from, to);
  countMessage(from);
  Time& last = sender.lastDelivery[to];
  last = std::max(last, scheduler.now() + scheduler.delay());
  sender.voteMessages += std::holds_alternative<MergedVotes>(message) ? 1 : 0;
  outcome.mostVoteMessages = std::max(outcome.mostVoteMessages, sender.voteMessages);
  outcome.mostPeers = std::max(outcome.mostPeers, sender.lastDelivery.size());
  if (tap_) {
    tap_(message);
  }
  if (inOutage(from, to)) {
    ++outcome.lostMessages;
    lossy_.emplace(from, to);
    return;
  }
  Message sent = scenario.throughWire ? decode(encode(message)).value() : message;
  if (scenario.tamper) {
    scenario.tamper(sent);
  }
  handle(to, last, [this, from, to, sent = std::move(sent)](const auto& handlers) {
    if (!over && connected(from, to)) {
      handlers.message(from, sent);
    }
  });
}

void World::closeSockets(Rank rank) {
  if (std::exchange(at(rank).handlers, nullptr) != nullptr) {
    for (const Rank other : at(rank).linked) {
      tellOfEnd(rank, other);
    }
  }
}

void World::end(Rank rank) {
  if (!over) {
    at(rank).ended = true;
    at(rank).crashed = at(rank).handlers != nullptr;
    scheduler.stop(rank);
    closeSockets(rank);
    onEnd();
  }
}

void World::print(const std::string& text) {
  static const bool kLogging = std::getenv("SIMULATION_LOG") != nullptr;
  if (kLogging && !over) {
    std::cerr << text << '\n';
  }
  if (text.starts_with("checked_nccl: notice") && !over) {
    outcome.notices.emplace_back(firstLine(text));
  }
  if (firstLine(text).find(" warning ") != std::string::npos && !over) {
    outcome.warnings.emplace_back(firstLine(text));
  }
  if (text.find("has stopped nothing") != std::string::npos && !over) {
    outcome.errors.push_back(text);
  }
  if (text.find("invariant") != std::string::npos) {
    violate(text);
  }
}

void World::violate(const std::string& what) {
  outcome.violations.push_back(what);
  print("violation");
}

}  // namespace checked_nccl::test
