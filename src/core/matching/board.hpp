#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <memory>

#include "core/call/vote.hpp"

namespace checked_nccl {

/// The votes of one lane's members on one host, laid out in memory that they all map.
///
/// Each row is written by one process and read by all. There is a row for each member, and one
/// more in which the host's leader submits the results that come from other hosts.
class Board {
 public:
  /// A rank submits at most a window of votes beyond the last result that it has read. Reading
  /// result k proves that every member has submitted k, and so has read k - window. A row of more
  /// than two windows therefore never overwrites a slot that is still needed.
  static constexpr Seq kWindow = 31;
  static constexpr Seq kWideWindow = 511;  ///< For a lane that predicts.

  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };

  /// Its slots follow it in memory.
  struct Row {
    alignas(Line) std::atomic<Seq> submitted;  ///< Every vote numbered below this is in its slot.
    alignas(Line) std::atomic<Seq> wakeAt;     ///< Wake the owner once this many are in; 0: do not.
    alignas(Line) std::atomic<Seq> finished;   ///< Outlives the owner, to say how far it got.

    bool has(Seq seq) const { return submitted.load() > seq; }
  };
  static_assert(std::atomic<Seq>::is_always_lock_free && sizeof(Vote) == sizeof(Line));

  static std::size_t bytesFor(std::size_t members, Seq window) {
    return (members + 1) * (sizeof(Row) + slotsFor(window) * sizeof(Vote));
  }

  /// `memory` is `bytesFor(members, window)` long, aligned for a Line, and was all zero at first.
  Board(std::shared_ptr<void> memory, std::size_t members, Seq window)
      : memory_(std::move(memory)), members_(members), slots_(slotsFor(window)) {}

  Row& row(std::size_t member) const {
    const std::size_t lines = sizeof(Row) / sizeof(Line) + slots_;
    return *reinterpret_cast<Row*>(static_cast<Line*>(memory_.get()) + member * lines);
  }
  Row& results() const { return row(members_); }

  Vote& slot(Row& row, Seq seq) const {
    return reinterpret_cast<Vote*>(&row + 1)[seq & (slots_ - 1)];
  }
  void submit(Row& row, Seq seq, const Vote& vote) const {
    slot(row, seq) = vote;
    row.submitted.store(seq + 1);
    __builtin_prefetch(&slot(row, seq + 1), 1);
  }

 private:
  static Seq slotsFor(Seq window) { return std::bit_ceil(2 * window + 1); }

  std::shared_ptr<void> memory_;
  std::size_t members_;
  Seq slots_;
};

}  // namespace checked_nccl
