#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/protocol/environment.hpp"

namespace checked_nccl {

struct Departure {
  Time at{};
  StatusPtr
      finalStatus;  ///< Null for a rank that ended without one, or whose final status has not come.
  bool hostLost = false;
};

/// The members of a lane that get the final status of one of them, and pass it to any other that
/// asks.
inline Ranks holdersOf(const Ranks& members, Rank rank) {
  constexpr std::size_t kHolders = 64;
  const auto place = static_cast<std::size_t>(std::ranges::find(members, rank) - members.begin());
  Ranks holders;
  for (std::size_t step = 1; place < members.size() && step < members.size() && step <= kHolders;
       ++step) {
    holders.push_back(members[(place + step) % members.size()]);
  }
  return holders;
}

/// A rank sends one message to at most this many others itself.
inline constexpr std::size_t kSpreadWidth = 32;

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

  void noteGone(Rank rank, const Departure& news) {
    Departure& known = departures_.try_emplace(rank, news).first->second;
    known.finalStatus = news.finalStatus ? news.finalStatus : known.finalStatus;
  }

  const std::map<Rank, Departure>& departures() const { return departures_; }
  bool gone(Rank rank) const { return departures_.contains(rank); }
  bool died(Rank rank) const { return gone(rank) && !departures_.at(rank).finalStatus; }
  const Departure* departure(Rank rank) const {
    return gone(rank) ? &departures_.at(rank) : nullptr;
  }

  /// Those of the ranks that a message can be passed on to. Its author may have met others too.
  Ranks presentOf(Ranks ranks) const {
    std::erase_if(ranks, [&](Rank rank) { return rank == self_ || !knows(rank) || gone(rank); });
    return ranks;
  }

  /// The rank is to get this one's final status: it is a holder, or has dealt with this one.
  void noteInterested(Rank rank) { interested_.insert(rank); }

  void send(Rank to, const Message& message) {
    noteInterested(to);
    environment_.send(to, message);
  }

  /// Sends a message to `ranks` down a tree: to the first of each of `width` runs, which passes it
  /// on to the rest of its run. Returns those first ranks.
  template <typename Spreadable>
  Ranks spread(Spreadable message, const Ranks& ranks, std::size_t width = kSpreadWidth) {
    Ranks heads;
    const auto run = static_cast<std::ptrdiff_t>((ranks.size() + width - 1) / width);
    for (auto head = ranks.begin(); head != ranks.end();) {
      const auto end = head + std::min(run, ranks.end() - head);
      message.onward.assign(head + 1, end);
      send(*head, message);
      heads.push_back(*head);
      head = end;
    }
    return heads;
  }

  /// Whether the others have been told to take this rank for gone.
  bool hasLeft() const { return hasLeft_; }
  void sendFinalStatus(const StatusPtr& status) {
    hasLeft_ = true;
    for (const Rank rank : interested_) {
      if (rank != self_ && !gone(rank)) {
        environment_.send(rank, FinalStatus{status});
      }
    }
  }

 private:
  Environment& environment_;
  const Rank self_;
  std::vector<bool> known_;  ///< By rank.
  std::set<Rank> interested_;
  std::map<Rank, Departure> departures_;
  bool hasLeft_ = false;
};

}  // namespace checked_nccl
