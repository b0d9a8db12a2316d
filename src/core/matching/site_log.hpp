#pragma once

#include <set>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

#include "core/call/call.hpp"
#include "core/call/vote.hpp"
#include "core/protocol/messages.hpp"
#include "core/protocol/status.hpp"

namespace checked_nccl {

inline constexpr std::size_t kFirstKept = 2;

inline constexpr std::size_t kMostKept = 6;

inline constexpr std::size_t kMostPlaces = 4096;

/// Remembers where a lane's ranks met from different lines, however long ago.
///
/// It is fed only merged votes, so every member keeps the same call numbers, each with its own
/// call. That lets a later report put them side by side.
class SiteLog {
 public:
  /// Records an approved call. Returns whether the evidence deserves a warning.
  bool record(Seq seq, const StepCall& call, const Vote& result) {
    if (result.apart()) {
      part({seq, call.whole()}, result);
      const bool metAtBoth =
          rendezvousPlaces_.contains(result.lowSite) && rendezvousPlaces_.contains(result.highSite);
      return result.sitesMatter() && (metAtBoth || result.has(Vote::NamesDiffer));
    }
    for (auto divergence = divergences_.rbegin(); apart_ && divergence != divergences_.rend();
         ++divergence) {
      divergence->end = divergence->end == 0 ? seq : divergence->end;
    }
    apart_ = apartWhereItMatters_ = false;
    lastMetSeq_ = seq;
    lastMet_ = call;
    const std::pair places(result.lowSite, result.highSite);
    if (std::exchange(lastPlaces_, places) != places && rendezvousPlaces_.size() < kMostPlaces) {
      rendezvousPlaces_.insert(result.lowSite);
      rendezvousPlaces_.insert(result.highSite);
    }
    return false;
  }

  const std::vector<SiteMismatch>& divergences() const { return divergences_; }

 private:
  void part(const Numbered& entry, const Vote& result) {
    // A run often opens with a barrier or broadcast that is apart by design, so the first call in
    // it at which ranks should have met is kept as well.
    if (!apart_ || (!apartWhereItMatters_ && result.sitesMatter())) {
      if (divergences_.size() == kMostKept) {
        divergences_.erase(divergences_.begin() + kFirstKept);
      }
      divergences_.push_back(
          {.at = entry, .lastMet = apart_ ? Numbered{} : Numbered{lastMetSeq_, lastMet_.whole()}});
    }
    apart_ = true;
    apartWhereItMatters_ = apartWhereItMatters_ || result.sitesMatter();
  }

  Seq lastMetSeq_ = 0;
  StepCall lastMet_;
  bool apart_ = false;
  bool apartWhereItMatters_ = false;
  std::vector<SiteMismatch> divergences_;
  std::unordered_set<std::uint32_t> rendezvousPlaces_;
  std::optional<std::pair<std::uint32_t, std::uint32_t>> lastPlaces_;  ///< Spares looking them up.
};

/// Keeps a lane's agreed calls that deserve a warning.
///
/// The first member writes the warning from the others' answers, when they may be far past the
/// call or have left. So every member keeps its own call. All decide from the merged vote, and so
/// keep the same ones.
class CallWarnings {
 public:
  /// Once for each kind and pair of sites. The member that `writes` the warning then owes it.
  void add(Kind kind, const CallId& id, const StepCall& call, const Vote& result, bool writes,
           Time now) {
    constexpr std::size_t kMostKept = 32;
    if (!known_.emplace(kind, result.lowSite, result.highSite).second) {
      return;
    }
    if (kept_.size() == kMostKept) {
      kept_.erase(kept_.begin());
    }
    kept_.push_back({id.number, call.whole()});
    if (writes) {
      owed_.push_back({.callId = id, .call = call.whole(), .since = now, .warning = kind});
    }
  }

  const std::vector<Numbered>& kept() const { return kept_; }
  const std::vector<PendingCall>& owed() const { return owed_; }

  void settle(Seq seq) {
    std::erase_if(owed_, [&](const PendingCall& call) { return call.callId.number == seq; });
  }

 private:
  std::set<std::tuple<Kind, std::uint32_t, std::uint32_t>> known_;
  std::vector<Numbered> kept_;  ///< The latest.
  std::vector<PendingCall> owed_;
};

}  // namespace checked_nccl
