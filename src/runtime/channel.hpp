#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/lane.hpp"
#include "runtime/operation.hpp"
#include "runtime/settings.hpp"

namespace checked_nccl {

class Job;

/// The program's end of a lane: it applies the launch policy, and blocks and wakes threads.
///
/// Thread-safe. All its state is guarded by the job's lock, which it drops to call out.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  /// How long a gate waits for the peers before it launches anyway.
  static constexpr Time kGatePatience = std::chrono::seconds(1);

  Channel(std::shared_ptr<Job> job, Lane& lane);

  const std::shared_ptr<Job>& job() const { return job_; }
  const Ranks& members() const { return members_; }
  Id group() const { return group_; }
  void setTimeout(Time timeout);
  void extendTimeout(Time extra);

  /// Makes a call that is followed to its end. A send or recv is always deferred.
  void submit(CallPtr call, const OperationPtr& operation, Launch policy,
              std::optional<Time> timeout = std::nullopt);

  /// Makes a call that `launch` starts on this thread, and that is not followed any further. It
  /// first waits for the peers, for at most `patience`.
  void pass(CallPtr call, const std::function<void()>& launch, Time patience,
            std::optional<Time> timeout = std::nullopt);

  /// Throws the operation's error. Returns false if it has not ended within `limit`.
  bool wait(Operation& operation, std::optional<Time> limit = std::nullopt);

  /// Throws if the operation, which has ended, did so with a report.
  void raiseIfReported(const Operation& operation);

  /// Sets what is run, on a spare thread, to stop work that was launched ahead of a fault.
  void onAbort(std::function<void()> abort);

  struct Closed {
    bool failed = false;
    bool stranded = false;  ///< The inner backend is still busy with work that may never end.
    ReportPtr unseen;       ///< One of this rank's calls failed, and the program never asked.
  };

  /// Finishes this rank's share of the calls in flight, and leaves the lane. Given `raised`, it
  /// abandons the calls that have not started.
  Closed close(const std::optional<Raised>& raised, Stack at = {});

 private:
  friend class Job;
  using Lock = std::unique_lock<std::mutex>;

  /// A collective in the order of launching. One with no operation is launched by its own thread.
  struct Queued {
    Seq seq;
    OperationPtr operation;
  };

  // The job passes on what its node has decided.
  void matched(const Ticket& ticket, Rank sender);
  void ended(const Ticket& ticket, const ReportPtr& report);
  void failed(const ReportPtr& report, Time now);
  void launchSoon();
  void watch(Time now);
  void watchInterrupt();
  void describe(Status& status);

  std::vector<Ticket> awaitedFutures() const;
  static bool& insideCallback();
  Lock enter();
  Ticket post(Lock& lock, CallPtr call, std::optional<Time> timeout, const OperationPtr& operation);
  void poll(Lock& lock, bool listen);
  void gate(Lock& lock, const Ticket& ticket, Time patience);
  bool await(Lock& lock, const Ticket& ticket, Time limit, bool interruptible,
             const std::function<bool()>& done);
  bool launchable() const;
  void launchReady(Lock& lock);
  void returned(const OperationPtr& operation, const std::exception_ptr& error, bool refused);
  void settleLater(OperationPtr operation);
  void settleBacklog();
  bool settle(Lock& lock, Operation& operation, bool mayBlock);
  void deliver(Lock& lock, const ReportPtr& report);
  [[noreturn]] void raise(Lock& lock, const ReportPtr& report);
  void awaitCallbacks(Lock& lock);
  void drain(Lock& lock, bool hurried);

  const std::shared_ptr<Job> job_;
  const Ranks members_;
  const Id group_;
  Lane* lane_;  ///< Null once closed.
  std::condition_variable changed_;
  std::map<Ticket, OperationPtr> open_;
  std::deque<Queued> collectives_;
  std::deque<OperationPtr> transfers_;  ///< Matched, and to be launched in this order.
  std::deque<OperationPtr> unsettled_;
  Seq agreed_ = 0;    ///< Collectives below this have been approved,
  Seq released_ = 0;  ///< and those below this may be launched all the same.
  bool launching_ = false;
  bool launchScheduled_ = false;
  std::size_t settlers_ = 0;
  std::size_t settling_ = 0;  ///< Operations that are over, but whose callbacks are not.
  std::size_t inFlight_ = 0;  ///< Operations that the inner backend has not returned.
  std::optional<Ticket> oldestAtLastTick_;
  bool watchingInterrupt_ = false;
  Seq passedUpTo_ = 0;
  bool passedAhead_ = false;  ///< Work that is not followed was launched, and will never be met.
  bool ownCallFailed_ = false;
  ReportPtr failure_;
  std::optional<Time> exitAt_;
  std::function<void()> abort_;
};

}  // namespace checked_nccl
