#pragma once

#include <map>
#include <set>

#include "core/diagnosis/diagnosis.hpp"
#include "core/failure/announcer.hpp"

namespace checked_nccl {

/// Words the notices about this rank's pending calls, and withdraws them if a call goes ahead.
class Stalls {
 public:
  /// What this rank has offered to say of one pending call.
  struct Said {
    bool stall = false;  ///< A notice of a cycle counts too.
    bool cycle = false;
    bool loss = false;
    Time quietUntil{};  ///< Another rank has given the notice, or is about to.
  };

  Stalls(Environment& environment, Peers& peers, Lanes& lanes, Announcer& announcer, Time stall)
      : environment_(environment),
        peers_(peers),
        lanes_(lanes),
        announcer_(announcer),
        stall_(stall) {}

  Said said(const CallId& call) const;

  /// These do nothing while it is another rank's turn.
  void ofStall(const Evidence& evidence, Finding finding, Time now);
  void ofCycle(const Evidence& evidence, Finding finding, Time now);
  /// A rank was lost while the call was on the GPU. This is printed at once, and only once.
  void ofLoss(const Evidence& evidence, Finding finding);

  /// The waits of all but the `open` calls are over.
  void tick(const std::set<CallId>& open, Time now);

 private:
  struct Subject {
    Said said;
    std::uint64_t notice = 0;  ///< The id of the one that has been proposed.
    std::string name;          ///< For withdrawing a notice once the call is gone.
    Time since{};
  };

  Subject& subjectOf(const Evidence& evidence);
  bool offer(const Evidence& evidence, Finding finding, Time now);

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  Announcer& announcer_;
  const Time stall_;
  std::map<CallId, Subject> subjects_;
};

}  // namespace checked_nccl
