#pragma once

#include "runtime/channel/give_ways.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

class Sequencer;

/// How long a gate waits for the peers before it gives way.
inline constexpr Time kGatePatience = std::chrono::seconds(1);

/// The same before a blocking call whose values are checked, which they are not if it gives way.
inline constexpr Time kValuePatience = std::chrono::seconds(3);

/// Holds a thread whose collective is neither agreed nor predicted, and decides when to give way.
class Gate {
 public:
  explicit Gate(Sequencer& sequencer) : sequencer_(sequencer) {}

  /// See `Sequencer::gate`.
  [[gnu::noinline]] void pass(Lock& lock, const CallId& id, Time patience);

 private:
  Lane& lane() const;
  std::uint32_t siteOf(const CallId& id) const;
  void awaitPeers(Lock& lock, const CallId& id, Time patience);
  bool mayGiveWay(Lock& lock, const CallId& id, bool atOnce);

  Sequencer& sequencer_;
  GiveWays giveWays_;
  Seq agreedAtGiveWay_ = 0;
};

}  // namespace checked_nccl
