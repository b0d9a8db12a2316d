#pragma once

#include <map>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// Learns which of a rank's calls follows which, across all its lanes, so as to say where the rank
/// has left its routine. A call is known by its lane, its op and its lines.
class Routine {
 public:
  [[gnu::hot]] void note(Id lane, const Call& call, std::uint64_t activity) {
    const Key key = keyOf(lane, call);
    const auto known = std::ranges::find(last_->next, key, &Edge::key);
    Edge& edge = known != last_->next.end() ? *known : branchOff(key, call, activity);
    ++edge.times;
    ++(last_ = edge.to)->times;
  }

  bool includes(Id lane, const Call& call) const {
    const auto found = places_.find(keyOf(lane, call));
    return found != places_.end() && found->second.times > kFewestTimes;
  }

  std::vector<Detour> detours() const {
    std::vector<Detour> open;
    for (const Taken& taken : taken_) {
      callsIn(taken.detour.lane) == taken.callsInLane ? open.push_back(taken.detour) : void();
    }
    return open;
  }

 private:
  static constexpr std::uint64_t kFewestTimes = 2;

  using Key = std::tuple<std::uint32_t, Id, Op>;
  struct Place;
  struct Edge {
    Key key;
    Place* to;
    std::uint64_t times = 0;
  };
  struct Place {
    SitePtr site;
    std::uint64_t times = 0;
    std::vector<Edge> next;
  };
  struct Taken {
    Detour detour;
    std::uint64_t callsInLane;
  };

  static Key keyOf(Id lane, const Call& call) { return {call.site->path, lane, call.op}; }

  std::uint64_t callsIn(Id lane) const {
    std::uint64_t calls = 0;
    for (const auto& [key, place] : places_) {
      calls += std::get<Id>(key) == lane ? place.times : 0;
    }
    return calls;
  }

  [[gnu::noinline]] Edge& branchOff(const Key& key, const Call& call, std::uint64_t activity) {
    constexpr std::size_t kMostEdges = 4096;
    constexpr std::size_t kMostFromOnePlace = 64;
    constexpr std::size_t kMostDetours = 4;
    if (++edges_ > kMostEdges || last_->next.size() == kMostFromOnePlace) {
      places_.clear();
      taken_.clear();
      edges_ = 0;
      last_ = &places_[{}];
    }
    Place& place = places_.try_emplace(key, Place{call.site}).first->second;
    if (const auto usual = std::ranges::max_element(last_->next, {}, &Edge::times);
        usual != last_->next.end() && usual->times >= kFewestTimes) {
      const auto [path, lane, op] = usual->key;
      taken_.erase(taken_.begin(), taken_.begin() + (taken_.size() == kMostDetours ? 1 : 0));
      taken_.push_back(
          {{lane, op, usual->to->site, usual->times, call.site, place.times == 0, activity},
           callsIn(lane)});
    }
    return last_->next.emplace_back(Edge{key, &place});
  }

  std::map<Key, Place> places_;
  Place* last_ = &places_[{}];
  std::size_t edges_ = 0;
  std::vector<Taken> taken_;
};

}  // namespace checked_nccl
