#pragma once

#include "core/base/function_ref.hpp"
#include "core/failure/own_status.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Makes a fault that one rank has found into the one report of all, and fails the lanes with it.
class Verdicts {
 public:
  Verdicts(Environment& environment, Peers& peers, Lanes& lanes, OwnStatus& own)
      : environment_(environment), peers_(peers), lanes_(lanes), own_(own) {}

  /// Sends the verdict to its arbiter: the lowest rank of its audience that is `usable` and not
  /// gone. Ranks that find a fault at the same time pick the same arbiter. After `patience` the
  /// author does without it, and there may then be two reports.
  void propose(Verdict verdict, FunctionRef<bool(Rank)> usable, Time patience, Time now);

  /// With no arbiter, so that the groups have failed on this rank when it returns.
  void impose(Verdict verdict, bool author, Time now);

  void receive(const Verdict& verdict, Time now);
  void tick(Time now);

  /// Null for a sound group.
  ReportPtr failureOf(Id group) const;
  const ReportPtr& jobFailure() const { return jobFailure_; }

 private:
  void arbitrate(Verdict verdict, Time now);
  void apply(const Verdict& verdict, Time now);

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  OwnStatus& own_;
  std::map<Id, ReportPtr> failedGroups_;
  ReportPtr jobFailure_;              ///< Fails every group, also those that are made later.
  std::set<std::uint64_t> authored_;  ///< Reports that this rank has made, until they come back.
  std::multimap<Time, Verdict> proposals_;  ///< By when this rank stops waiting for the arbiter.
};

}  // namespace checked_nccl
