#pragma once

#include <list>
#include <map>
#include <optional>

#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// Pairs the sends and recvs of one lane, by peer and tag and in the order that they were made.
///
/// The receiver does the pairing: a sender offers a description of its message, and is told once a
/// fitting recv exists.
class Mailbox {
 public:
  struct Transfer {
    CallPtr call;
    Rank peer = kAnyRank;  ///< For an any-source recv, known once it is matched.
    bool matched = false;
    bool held = false;  ///< For a send: the receiver has its offer, and had no recv for it.
    Time posted{};
    Time extension{};  ///< Of the lane's timeout.
    Time matchedAt{};
    CallPtr sent;  ///< For a recv that is matched: the send.
    std::optional<Time> waitedSince;
    std::optional<Time> brokenSince;  ///< The inner backend failed it.
  };

  Mailbox(Environment& environment, Id lane, Rank self)
      : environment_(environment), lane_(lane), self_(self) {}

  Seq nextNumber() const { return next_; }
  std::optional<TransferMismatch> post(CallPtr call, Time now, Time extension);
  std::optional<TransferMismatch> receive(Rank from, const Offer& offer, Time now);
  void receive(Rank from, const Accept& accept, Time now);

  /// Answers an offer that no recv has met, if its sender waits for that.
  static void noteHeld(Environment& environment, Rank sender, const Offer& offer);
  void finish(Seq number);

  /// A transfer is pending only while a thread or a GPU waits for it.
  void markWaited(Seq number, std::optional<Time> since);
  void markBroken(Seq number, Time now);

  /// Whether a transfer may be launched without the risk of meeting one that does not fit, unseen.
  bool isOfferSeen(Seq number) const;

  /// Transfers are forgotten when they finish.
  const Transfer* find(Seq number) const;
  const std::map<Seq, Transfer>& transfers() const { return transfers_; }

  void describe(LaneStatus& status) const;

 private:
  static bool pairs(const OpenTransfer& offer, const Call& recv);
  std::optional<TransferMismatch> match(const OpenTransfer& offer, Seq recvNumber, Time now);

  Environment& environment_;
  Id lane_;
  Rank self_;
  Seq next_ = 0;
  std::map<Seq, Transfer> transfers_;
  std::list<OpenTransfer> offers_;  ///< Sends for which there is no recv yet.
  std::list<Seq> recvs_;            ///< Recvs for which there is no send yet.
};

}  // namespace checked_nccl
