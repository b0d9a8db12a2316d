#pragma once

#include <map>
#include <set>
#include <utility>

#include "core/protocol/environment.hpp"

namespace checked_nccl {

struct Departure {
  Time at{};
  StatusPtr farewell;  ///< Null for a rank that ended without one, or whose farewell has not come.
};

/// The ranks that this one can reach, and which of them have left.
class Peers {
 public:
  Peers(Environment& environment, Rank self) : environment_(environment), self_(self) {}

  Rank self() const { return self_; }

  /// Makes a rank known as one that can be sent messages, also after it has left and come back.
  void meet(Rank rank) {
    const auto place = static_cast<std::size_t>(rank);
    if (knows(rank)) {
      departures_.erase(rank);
    }
    known_.resize(std::max(known_.size(), place + 1));
    known_[place] = true;
  }

  bool knows(Rank rank) const {
    const auto place = static_cast<std::size_t>(rank);
    return place < known_.size() && known_[place];
  }

  Ranks known() const {
    Ranks ranks;
    for (Rank rank = 0; std::cmp_less(rank, known_.size()); ++rank) {
      if (knows(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  void noteGone(Rank rank, const StatusPtr& farewell, Time now) {
    Departure& departure = departures_.try_emplace(rank, Departure{now}).first->second;
    departure.farewell = farewell ? farewell : departure.farewell;
    unheard_.erase(rank);
  }

  const std::map<Rank, Departure>& departures() const { return departures_; }
  bool gone(Rank rank) const { return departures_.contains(rank); }
  const Departure* departure(Rank rank) const {
    return gone(rank) ? &departures_.at(rank) : nullptr;
  }

  /// Those of the ranks that a message can be passed on to. Its author may have met others too.
  Ranks presentOf(Ranks ranks) const {
    std::erase_if(ranks, [&](Rank rank) { return rank == self_ || !knows(rank) || gone(rank); });
    return ranks;
  }

  /// The rank has asked or offered this one something, and so is to get its farewell.
  void noteInterested(Rank rank) { interested_.insert(rank); }

  void sayFarewell(const StatusPtr& status) {
    // The nearest ranks keep the farewell, and pass it to any other that misses this one later.
    constexpr std::size_t kNearest = 64;
    Ranks ranks = known();
    std::rotate(ranks.begin(), std::ranges::upper_bound(ranks, self_), ranks.end());
    ranks.resize(std::min(ranks.size(), kNearest));
    ranks.insert(ranks.end(), interested_.begin(), interested_.end());
    for (const Rank rank : ranks) {
      if (rank != self_ && !gone(rank) && unheard_.insert(rank).second) {
        environment_.send(rank, Farewell{status});
      }
    }
  }

  void noteFarewellHeard(Rank rank) { unheard_.erase(rank); }
  bool farewellHeard() const { return unheard_.empty(); }

 private:
  Environment& environment_;
  const Rank self_;
  std::vector<bool> known_;  ///< By rank.
  std::set<Rank> interested_;
  std::map<Rank, Departure> departures_;
  std::set<Rank> unheard_;  ///< Ranks that have not confirmed this one's farewell.
};

}  // namespace checked_nccl
