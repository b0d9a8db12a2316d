#pragma once

#include "core/diagnosis/diagnosis.hpp"
#include "core/matching/lanes.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Has one rank print a notice, however many wait for the same ranks, in whichever groups, and
/// withdraws it if the call goes ahead.
///
/// A rank that would print one asks an arbiter first. If that is silent, it prints all the same.
class Notices {
 public:
  /// What this rank has offered to say of one pending call.
  struct Said {
    bool stall = false;  ///< A notice of a cycle counts too.
    bool cycle = false;
    bool loss = false;
    Time quietUntil{};  ///< Another rank has given the notice, or is about to.
  };

  Notices(Environment& environment, Peers& peers, Lanes& lanes, Time stall)
      : environment_(environment), peers_(peers), lanes_(lanes), stall_(stall) {}

  Said said(const CallId& call) const;

  /// These do nothing while it is another rank's turn.
  void ofStall(const Evidence& evidence, Finding& finding, Time now);
  void ofCycle(const Evidence& evidence, Finding& finding, Time now);

  /// A rank was lost while the call was on the GPU. This is printed at once, and only once.
  void ofLoss(const Evidence& evidence, Finding& finding);

  void receive(Rank from, const NoticeClaim& claim);
  void receive(const NoticeGrant& grant);
  void receive(Rank from, const Stalled& stalled);

  /// The waits of all but the `open` calls are over.
  void tick(const std::set<CallId>& open, Time now);

 private:
  struct Claim {
    enum class State : std::uint8_t { Offered, Printed, Refused };

    ReportPtr notice;
    Ranks silent;  ///< They would not pass the news on.
    Rank arbiter = 0;
    Time deadline{};
    State state = State::Offered;
  };

  struct Subject {
    Said said;
    std::optional<Claim> claim;
    std::string name;  ///< For withdrawing a notice once the call is gone.
    Time since{};
  };

  Subject& subjectOf(const Evidence& evidence);
  bool offer(const Evidence& evidence, Finding& finding, const std::string& headline, Time now);

  /// Returns whether this rank had printed it.
  bool release(const CallId& call, Subject& subject);
  void send(Rank arbiter, const NoticeClaim& claim);
  void tellOfStall(const Ranks& ranks, ReportPtr notice);

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  const Time stall_;
  std::map<CallId, Subject> subjects_;
  std::map<std::pair<Rank, CallId>, Ranks> granted_;  ///< As arbiter: whom each notice is about.
};

}  // namespace checked_nccl
