#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/base/containers.hpp"
#include "core/matching/board.hpp"
#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// Merges the votes of a lane's members, call by call, and gives every member the result.
///
/// On one host, each member reads all the votes from the board. With several, the first member on
/// each host is its leader: leaders merge their host's votes, pass them up a tree, and post the
/// result that comes back down. In a lane that predicts, they do so in batches unless flushed.
class Agreement {
 public:
  /// A leader sends up to nine messages for each batch.
  static constexpr Seq kBatch = 256;
  static_assert(kBatch < Board::kWideWindow);

  Agreement(Environment& environment, const LaneSpec& spec, Rank self, Seq first);

  Seq window() const { return window_; }
  std::size_t boardBytes() const { return Board::bytesFor(local_.size(), window_); }
  void attach(std::shared_ptr<void> memory);

  /// Until then, this rank sees no vote of its host's other members, and they see none of its own.
  bool attached() const { return board_.has_value(); }

  /// Adds this rank's vote for the next call.
  void submit(const Vote& vote, bool predicted);

  /// Whether `next` needs calling after a predicted vote. Results are cheaper to read in bulk.
  bool wantsPoll() const {
    constexpr Seq kPollEvery = 64;
    static_assert(kBatch % kPollEvery == 0);
    return written_ % kPollEvery == 0 || mustListen();
  }

  void receive(Rank from, const MergedVotes& merged);

  /// Has all hosts pass on the votes below `until` as they come. `from` is who asks for that.
  void flushVotes(Seq until, Rank from = kAnyRank);
  bool mustFlush(Seq seq) const { return seq < flushed_; }

  /// The result for the next undecided call, once every member has voted on it.
  std::optional<Vote> next();

  /// Whether `next` has a result from the board alone. Cheap enough to spin on.
  bool ready() const {
    return board_ && (hosts_ == 1 ? decided_ < written_ && othersHave(decided_)
                                  : board_->results().has(decided_));
  }

  /// Whether all the votes come by shared memory, and so need no thread of ours to run.
  bool oneHost() const { return hosts_ == 1; }

  /// Asks to be woken when `next` will have a result. Call `next` afterwards, as it may have one
  /// already. Unless `promptly`, the wake-up comes only when the backlog needs it.
  void listen(bool promptly);

  /// Whether the protocol itself needs this rank to be woken, whatever its program wants.
  bool mustListen() const { return (relays() && mustFlush(relayed_)) || !backlog_.empty(); }

  /// This rank's vote for `seq`, if it is on the board, merged with those that are there so far.
  std::optional<Vote> visible(Seq seq) const;

  void noteFinished(Seq count) {
    if (board_) {
      board_->row(index_).finished.store(count, std::memory_order_release);
    }
  }

  /// The members on this host that have finished a call, or those that have not.
  Ranks onBoard(Seq seq, bool finished) const;

  /// The ranks that this one hears from directly.
  Ranks neighbours() const;

 private:
  bool relays() const { return hosts_ > 1 && index_ == 0; }
  bool othersHave(Seq seq) const;
  std::optional<Vote> hostVote(Seq seq) const;
  void flush();
  void wakeReaders();
  Seq submittedByHost() const;
  Seq relayable() const;
  void relay();
  void announce(const Message& results);
  void wakeIfDue(std::size_t member, Seq available);

  Environment& environment_;
  Id lane_;
  Seq window_;
  Ranks local_;             ///< The members on this host, in group order.
  std::size_t index_ = 0;   ///< This rank's place in `local_`.
  std::uint16_t mark_ = 0;  ///< What stands for it in `Vote::last`.
  std::size_t hosts_ = 0;
  std::optional<Rank> parent_;
  std::map<Rank, RingBuffer<Vote>> children_;  ///< What each child has sent, from `relayed_` on.
  std::optional<Board> board_;
  Message outgoing_ = MergedVotes{};  ///< Kept for its memory.
  RingBuffer<Vote> backlog_;  ///< Own votes from `written_` on, waiting for room on the board.
  Seq flushed_ = 0;
  Seq written_;
  Seq relayed_;
  Seq decided_;
};

}  // namespace checked_nccl
