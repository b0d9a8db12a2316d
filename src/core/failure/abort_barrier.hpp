#pragma once

#include <set>
#include <utility>

#include "core/base/function_ref.hpp"
#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// Finds out when every living member of a lane can take an abort. An aborted kernel hands
/// unfinished data to its peers' kernels, which then end as if all were well.
///
/// Answers go up a tree of the living members. They name their ranks, so members who disagree about
/// the tree can delay the end but never hasten it.
class AbortBarrier {
 public:
  AbortBarrier(Environment& environment, Id lane, Rank self)
      : environment_(environment), lane_(lane), self_(self) {}

  /// This rank can take one. Its own abort waits for the others until `patience` at most.
  void answer(const Ranks& members, Time patience);
  void receive(const ReadyToAbort& ready);

  /// Passes on what is new.
  void advance(FunctionRef<bool(Rank)> gone);

  /// Until when this rank must not abort, unless more is heard.
  Time holdsUntil() const { return complete_ ? Time{} : patience_; }

 private:
  Environment& environment_;
  Id lane_;
  Rank self_;
  Ranks members_;  ///< Empty until this rank has answered.
  std::set<Rank> heard_;
  std::pair<Rank, std::size_t> passed_;  ///< To whom how many of those were last sent.
  Time patience_{};
  bool complete_ = false;
};

}  // namespace checked_nccl
