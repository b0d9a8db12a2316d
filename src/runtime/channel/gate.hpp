#pragma once

#include "runtime/channel/give_ways.hpp"
#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

class Sequencer;

/// What a call waits for at its gate.
enum class Hold : std::uint8_t {
  ForBoard,   ///< Only until its vote can be seen by its host's other ranks.
  Briefly,    ///< `kGatePatience`
  ForValues,  ///< `kValuePatience`
  UntilAgreed,
};

/// How long a gate waits for the peers before it gives way.
inline constexpr Time kGatePatience = std::chrono::seconds(1);

/// The same before a blocking call whose values are checked, which they are not if it gives way.
inline constexpr Time kValuePatience = std::chrono::seconds(3);

/// Holds a thread whose collective is neither agreed nor predicted, and decides when to give way.
class Gate {
 public:
  explicit Gate(Sequencer& sequencer) : sequencer_(sequencer) {}

  /// Returns once the collective is agreed or predicted, or when it gives way. Throws if the lane
  /// fails.
  [[gnu::noinline]] void pass(Lock& lock, const CallId& id, Hold hold);

 private:
  Lane& lane() const;
  std::uint32_t siteOf(const CallId& id) const;
  void awaitPeers(Lock& lock, const CallId& id, Hold hold);
  bool mayGiveWay(Lock& lock, const CallId& id, bool atOnce);

  Sequencer& sequencer_;
  GiveWays giveWays_;
  Seq agreedAtGiveWay_ = 0;
};

}  // namespace checked_nccl
