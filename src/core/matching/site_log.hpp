#pragma once

#include <unordered_set>
#include <utility>
#include <vector>

#include "core/call/step_call.hpp"
#include "core/protocol/messages.hpp"

namespace checked_nccl {

/// Remembers where a lane's ranks met from different lines, however long ago.
///
/// It is fed only merged votes, so every member keeps the same call numbers, each with its own
/// call. That lets a later report put them side by side.
class SiteLog {
 public:
  /// Records an approved call. Returns whether the evidence deserves a warning.
  bool record(Seq seq, const StepCall& call, const Vote& result);

  const std::vector<SiteDivergence>& divergences() const { return divergences_; }

 private:
  void part(const Numbered& entry, const Vote& result);

  Seq lastMetSeq_ = 0;
  StepCall lastMet_;
  bool apart_ = false;
  bool apartWhereItMatters_ = false;
  std::vector<SiteDivergence> divergences_;
  std::unordered_set<std::uint32_t> meetingPlaces_;
  std::optional<std::pair<std::uint32_t, std::uint32_t>> lastPlaces_;  ///< Spares looking them up.
};

}  // namespace checked_nccl
