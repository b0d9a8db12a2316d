#include "simulation/world.hpp"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "core/base/ranks.hpp"
#include "core/base/timing.hpp"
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
  scheduler.submit(rank, when, [this, rank, action = std::move(action)] {
    if (const Network::Handlers* handlers = at(rank).handlers) {
      action(*handlers);
    }
  });
}

void World::breakLinks(Rank rank, Time duration) {
  outage_ = hostOf(rank);
  scheduler.submit(Scheduler::kNoRank, scheduler.now() + duration, [this] { outage_.reset(); });
  for (Rank from = 0; std::cmp_less(from, endpoints_.size()); ++from) {
    for (const auto& [to, link] : at(from).links) {
      if (inOutage(from, to)) {
        reset(from, to, duration);
      }
    }
  }
}

void World::cutOff(Rank rank) {
  cutOff_.insert(hostOf(rank));
  for (Rank one = 0; std::cmp_less(one, endpoints_.size()); ++one) {
    for (const Rank other : at(one).linked) {
      if (!connected(one, other)) {
        tellOfEnd(other, one);
      }
    }
  }
}

/// Breaks a connection, which the sender makes again after `duration`.
void World::reset(Rank from, Rank to, Time duration) {
  Link& link = at(from).links[to];
  ++link.connection;
  if (!std::exchange(link.broken, true)) {
    handle(from, scheduler.now() + duration + scheduler.delay(), [this, from, to, &link](auto&) {
      link.broken = false;
      link.next = link.outbox.rewind();
      outcome.resent += link.outbox.allAcknowledged() ? 0 : 1;
      transmit(from, to);
    });
  }
}

void World::transmit(Rank from, Rank to) {
  Link& link = at(from).links[to];
  if (inOutage(from, to)) {
    reset(from, to, kTick);
  }
  for (; !link.broken && link.outbox.next() != nullptr; link.outbox.noteTaken()) {
    link.lastDelivery = std::max(link.lastDelivery, scheduler.now() + scheduler.delay());
    handle(to, link.lastDelivery,
           [this, from, to, &link, connection = link.connection, number = link.next++,
            message = *link.outbox.next()](const auto& handlers) {
             if (over || !connected(from, to) || connection != link.connection) {
               return;
             }
             // A connection breaks before a message, or between that and its acknowledgement.
             const bool mayBreak =
                 scenario.resets && hostOf(from) != hostOf(to) && at(from).handlers != nullptr;
             const std::uint64_t chance = mayBreak ? scheduler.random() % 64 : 2;
             if (chance != 0 && link.inbox.admit(number)) {
               handlers.message(from, message);
             }
             chance < 2 ? reset(from, to, {}) : void(link.outbox.acknowledge(link.inbox.received));
           });
  }
}

bool World::flushed(Rank rank) {
  return std::ranges::all_of(at(rank).links, [&](const auto& entry) {
    return entry.second.outbox.allAcknowledged() || at(rank).knownGone.contains(entry.first);
  });
}

/// Connecting to a rank that has ended is refused, which is the news of its end.
void World::link(Rank from, Rank to) {
  at(from).linked.insert(to);
  if (at(to).linked.insert(from).second && (at(to).handlers == nullptr || !connected(from, to))) {
    tellOfEnd(to, from);
  }
}

/// The news comes by another connection than the rank's messages, and can overtake them.
void World::tellOfEnd(Rank gone, Rank other) {
  const bool hostLost = !connected(gone, other);
  if (!over && inOutage(gone, other)) {
    handle(other, scheduler.now() + kTick, [=, this](auto&) { tellOfEnd(gone, other); });
  } else if (!over) {
    handle(other, scheduler.now() + scheduler.delay() + (hostLost ? kHostLimit : Time{}),
           [=, this](const auto& handlers) {
             at(other).knownGone.insert(gone);
             handlers.gone(gone, hostLost);
           });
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
  Outbox<Message>& outbox = sender.links[to].outbox;
  sender.voteMessages += std::holds_alternative<MergedVotes>(message) ? 1 : 0;
  outcome.mostVoteMessages = std::max(outcome.mostVoteMessages, sender.voteMessages);
  outcome.mostPeers = std::max(outcome.mostPeers, sender.links.size());
  if (tap_) {
    tap_(message);
  }
  Message sent = scenario.throughWire ? decode(encode(message)).value() : message;
  if (scenario.tamper) {
    scenario.tamper(sent);
  }
  outbox.push(std::move(sent));
  transmit(from, to);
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
  if (text.find("invariant") != std::string::npos) {
    violate(text);
  }
}

void World::violate(const std::string& what) {
  outcome.violations.push_back(what);
  print("violation");
}

}  // namespace checked_nccl::test
