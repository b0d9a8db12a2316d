#pragma once

#include "core/failure/models.hpp"
#include "core/matching/lanes.hpp"

namespace checked_nccl {

/// What this rank's program is doing, and the status that says so to other ranks.
class OwnStatus {
 public:
  OwnStatus(Environment& environment, Lanes& lanes, Rank self)
      : environment_(environment), lanes_(lanes), self_(self) {}

  /// Changes whenever the rank makes, launches, finishes or waits for a call.
  std::uint64_t activity() const { return activity_; }
  std::uint64_t noteActivity() { return ++activity_; }

  /// The program has made a call, so it has got over whatever went wrong before.
  void noteCall() {
    ++activity_;
    ++calls_;
    if (!exiting_) {
      cause_.reset();
      raised_.reset();
      brokenLane_ = 0;
    }
  }
  std::uint64_t calls() const { return calls_; }
  void noteCreation(const std::string& name, CallPtr call);

  Models& models() { return models_; }

  /// Counts the program's callbacks that are due or running, and not blocked in a call.
  void countCallbacks(int change) { callbacks_ += change; }

  /// The program has been given this error. If it now leaves, that is why.
  void noteDelivered(const ReportPtr& report) { cause_ = report; }

  /// The inner backend has failed a running call, as it does when a peer has gone.
  void noteBackendError(Id lane) { brokenLane_ = lane; }

  /// The program is leaving a lane or the job, with this exception or with none.
  void noteRaised(std::optional<Raised> raised);
  bool leavesInError() const { return raised_.has_value(); }
  void noteExiting() { exiting_ = true; }

  /// Returns a handle for `endWait`. A `bounded` wait has a time limit of its own.
  std::uint64_t beginWait(std::int64_t thread, const CallId& id, bool bounded, Time now);
  void endWait(std::uint64_t handle);

  /// Nothing if the call has been forgotten, or ended by a failure.
  std::optional<Wait> describeWait(std::int64_t thread, const CallId& id);

  StatusPtr answer(const StatusQuery& query);
  StatusPtr farewell();

 private:
  struct Waiter {
    std::uint64_t handle;
    std::int64_t thread;
    CallId call;
    bool bounded;
  };

  Environment& environment_;
  Lanes& lanes_;
  const Rank self_;
  std::uint64_t activity_ = 0;
  std::uint64_t calls_ = 0;
  std::vector<Waiter> waiters_;
  std::deque<std::pair<std::string, CallPtr>> creations_;  ///< By group name, newest first.
  Models models_;
  int callbacks_ = 0;
  ReportPtr cause_;
  Id brokenLane_ = 0;
  std::optional<Raised> raised_;
  bool exiting_ = false;
};

}  // namespace checked_nccl
