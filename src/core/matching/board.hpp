#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "core/call/vote.hpp"

namespace checked_nccl {

/// The votes of one lane's members on one host, laid out in memory that they all map.
///
/// Each row is written by one process and read by all. There is a row for each member, and one
/// more in which the host's leader posts the results that come from other hosts.
class Board {
 public:
  /// A rank posts at most this many votes beyond the last result that it has read. Reading result
  /// k proves that every member has posted k, and so has read k - kWindow. A row of more than two
  /// windows therefore never overwrites a slot that is still needed.
  static constexpr Seq kWindow = 31;
  static constexpr Seq kSlots = 64;
  static_assert(kSlots > 2 * kWindow);

  struct Row {
    alignas(64) std::atomic<Seq> posted;    ///< Every vote numbered below this is in `votes`.
    alignas(64) std::atomic<Seq> wakeAt;    ///< Wake the owner once this many are in; 0: do not.
    alignas(64) std::atomic<Seq> finished;  ///< Outlives the owner, to say how far it got.
    alignas(64) std::array<Vote, kSlots> votes;

    void post(Seq seq, const Vote& vote) {
      votes[seq % kSlots] = vote;
      posted.store(seq + 1);
    }
    bool has(Seq seq) const { return posted.load() > seq; }
    const Vote& at(Seq seq) const { return votes[seq % kSlots]; }
  };
  static_assert(std::atomic<Seq>::is_always_lock_free);

  static std::size_t bytesFor(std::size_t members) { return (members + 1) * sizeof(Row); }

  /// `memory` is `bytesFor(members)` long, aligned for a Row, and was all zero at first.
  Board(std::shared_ptr<void> memory, std::size_t members)
      : memory_(std::move(memory)), members_(members) {}

  Row& row(std::size_t member) const { return static_cast<Row*>(memory_.get())[member]; }
  Row& results() const { return row(members_); }

 private:
  std::shared_ptr<void> memory_;
  std::size_t members_;
};

}  // namespace checked_nccl
