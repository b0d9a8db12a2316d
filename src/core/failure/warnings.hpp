#pragma once

#include <map>
#include <set>

#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Gets a warning or notice that any member may find by itself printed once, by the group's first
/// rank. If that one does not confirm it, the finder prints it.
class Warnings {
 public:
  Warnings(Environment& environment, Peers& peers) : environment_(environment), peers_(peers) {}

  /// Warnings with equal keys are about the same mistake.
  bool isNew(std::uint64_t key) const { return !known_.contains(key); }

  /// One with neither a report nor a notice has been suppressed, and only becomes known.
  void raise(Rank first, const Warning& warning, Time now);

  void receive(Rank from, const Warning& warning);
  void receive(const WarningHeard& heard) { unconfirmed_.erase(heard.key); }
  void tick(Time now);

  /// Whether this rank may yet have to print one.
  bool pending() const { return !unconfirmed_.empty(); }

 private:
  void print(const Warning& warning);

  Environment& environment_;
  Peers& peers_;
  std::set<std::uint64_t> known_;
  std::map<std::uint64_t, std::pair<Time, Warning>> unconfirmed_;  ///< By key, with a deadline.
};

}  // namespace checked_nccl
