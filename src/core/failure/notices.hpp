#pragma once

#include "core/failure/peers.hpp"

namespace checked_nccl {

/// Has one rank print a notice, however many wait for the same ranks, in whichever groups.
///
/// A rank that would print one asks an arbiter first. If that is silent, it prints all the same.
class Notices {
 public:
  Notices(Environment& environment, Peers& peers) : environment_(environment), peers_(peers) {}

  /// `about` are the ranks that hold the call up.
  void offer(const CallId& call, const Ranks& about, std::string text, Rank arbiter, Time now);

  /// Whether another rank has printed it. That is said once, and it may then be offered again.
  bool takeRefusal(const CallId& call);

  /// The call's wait is over. Returns whether this rank had printed a notice of it.
  bool end(const CallId& call);

  void receive(Rank from, const NoticeClaim& claim);
  void receive(const NoticeGrant& grant);
  void tick(Time now);

 private:
  struct Notice {
    enum class State : std::uint8_t { Offered, Printed, Refused };

    std::string text;
    Rank arbiter = 0;
    Time deadline{};
    State state = State::Offered;
  };

  void claim(Rank arbiter, const NoticeClaim& claim);

  Environment& environment_;
  Peers& peers_;
  std::map<CallId, Notice> own_;
  std::map<std::pair<Rank, CallId>, Ranks> granted_;  ///< As arbiter: whom each notice is about.
};

}  // namespace checked_nccl
