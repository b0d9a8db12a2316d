#pragma once

#include <algorithm>
#include <deque>
#include <set>

#include "core/base/check.hpp"
#include "core/base/containers.hpp"
#include "core/call/call.hpp"

namespace checked_nccl {

/// Says which of a lane's calls may be launched next: collectives in call order, and sends and
/// recvs as they are matched, one at a time. It knows no lock and no thread.
class LaunchOrder {
 public:
  /// The collective's own thread is to launch it, unless `defer` follows.
  void add(Seq seq) { collectives_.push({seq}); }

  /// Any thread may launch this call: a collective once it is allowed, and a send or recv at once.
  void defer(const CallId& id) {
    anyDeferred_ = true;
    if (id.p2p) {
      p2ps_.push_back(id.number);
    } else {
      INVARIANT(find(id.number) != collectives_.end());
      find(id.number)->deferred = true;
    }
  }

  /// The call will not be launched.
  void remove(const CallId& id) {
    if (id.p2p) {
      removedP2ps_.insert(id.number);
    } else if (const auto found = find(id.number); found != collectives_.end()) {
      found->removed = true;
    }
    skipRemoved();
  }

  void noteAgreed(Seq seq) { agreed_ = seq + 1; }

  /// The calls before a predicted one are all agreed or predicted.
  void notePredicted(Seq seq) { predicted_ = seq + 1; }

  /// Whether the collective is agreed or predicted, so that it can only end with a right result.
  bool isAgreedOrPredicted(Seq seq) const { return seq < std::max(agreed_, predicted_); }

  /// Allows the collectives up to `seq`, agreed or not.
  void allow(Seq seq) { allowed_ = std::max(allowed_, seq + 1); }
  bool isAllowed(Seq seq) const { return isAgreedOrPredicted(seq) || seq < allowed_; }

  /// Whether each collective before this one has been launched or allowed.
  bool followsAllowed(Seq seq) const {
    return collectives_.empty() || collectives_.front().seq == seq || isAllowed(seq - 1);
  }

  /// Whether a gate has launched unagreed, and the peers have yet to catch up.
  bool gaveWay() const { return allowed_ > std::max(agreed_, predicted_); }
  bool runsAhead() const { return std::max(allowed_, predicted_) > agreed_; }

  /// Whether the calls before this collective have all been launched.
  bool isNext(Seq seq) const {
    return !launching_ && !collectives_.empty() && collectives_.front().seq == seq;
  }

  /// False only if `ready` has nothing.
  bool anyDeferred() const { return anyDeferred_; }

  /// The deferred call that may be launched now, without its lane.
  std::optional<CallId> ready() const {
    if (launching_ || (p2ps_.empty() && collectives_.empty())) {
      return std::nullopt;
    }
    if (!p2ps_.empty()) {
      return CallId{.number = p2ps_.front(), .p2p = true};
    }
    const Collective& next = collectives_.front();
    return next.deferred && isAllowed(next.seq) ? std::optional(CallId{.number = next.seq})
                                                : std::nullopt;
  }

  [[gnu::hot]] void beginLaunch(const CallId& id) {
    INVARIANT(id.p2p ? !launching_ && p2ps_.front() == id.number : isNext(id.number));
    id.p2p ? p2ps_.pop_front() : collectives_.pop_front();
    if (!collectives_.empty() || anyDeferred_) [[unlikely]] {
      skipRemoved();
    }
    launching_ = true;
  }
  void endLaunch() { launching_ = false; }

 private:
  struct Collective {
    Seq seq;
    bool deferred = false;
    bool removed = false;
  };

  /// Calls leave only at the front, so that failing all of them takes linear time.
  [[gnu::noinline]] void skipRemoved() {
    while (!collectives_.empty() && collectives_.front().removed) {
      collectives_.pop_front();
    }
    while (!removedP2ps_.empty() && !p2ps_.empty() && removedP2ps_.erase(p2ps_.front()) != 0) {
      p2ps_.pop_front();
    }
    if (p2ps_.empty()) {
      removedP2ps_.clear();
    }
    anyDeferred_ = anyDeferred_ && !(p2ps_.empty() && collectives_.empty());
  }

  RingBuffer<Collective>::iterator find(Seq seq) {
    const auto found = std::ranges::lower_bound(collectives_, seq, {}, &Collective::seq);
    return found != collectives_.end() && found->seq == seq ? found : collectives_.end();
  }

  RingBuffer<Collective> collectives_;
  std::deque<Seq> p2ps_;
  std::set<Seq> removedP2ps_;
  Seq agreed_ = 0;
  Seq predicted_ = 0;
  Seq allowed_ = 0;
  bool launching_ = false;
  bool anyDeferred_ = false;
};

}  // namespace checked_nccl
