#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>

#include "core/base/function_ref.hpp"
#include "core/matching/lane.hpp"
#include "runtime/channel/late_connection.hpp"
#include "runtime/channel/operation.hpp"
#include "runtime/process/settings.hpp"

namespace checked_nccl {

class Job;

/// What a channel asks of its inner backend. Each is called without the job's lock, and may be
/// empty.
struct BackendHooks {
  std::function<void()> abort;  ///< Stops work that was launched ahead of a fault.
  /// Whether it has lost a connection, so that its work cannot end. It is shared because every poll
  /// takes a copy, which must not allocate.
  std::shared_ptr<const std::function<bool()>> broken;
  std::function<void(const ReportPtr&)> failed;  ///< Saves its own account of a failure.
  Time grace{};  ///< How long after its timeout it leaves the process and its work alone.
};

/// The program's end of a lane: it applies the launch policy, and blocks and wakes threads.
///
/// Thread-safe. All its state is guarded by the job's lock, which it drops to call out.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  /// How long a gate waits for the peers before it launches anyway.
  static constexpr Time kGatePatience = std::chrono::seconds(1);

  /// `timeout` is the inner backend's, which the settings may have cut for the lane.
  Channel(std::shared_ptr<Job> job, Lane& lane, Time timeout);

  const std::shared_ptr<Job>& job() const { return job_; }
  const Ranks& members() const { return members_; }
  Id group() const { return group_; }

  /// That of a GPU call under the job's launch policy.
  Time gatePatience() const;

  void setTimeout(Time timeout);
  void extendTimeout(Time extra);

  /// The inner backend lets calls outlast its timeout, so from now on only the settings give one.
  void dropTimeout();
  Time timeout();

  /// Makes a call that is followed to its end. A send or recv is always deferred.
  void submit(CallPtr call, const OperationPtr& operation, LaunchPolicy policy,
              std::optional<Time> timeout = std::nullopt);

  /// The same for a collective. Returns null if it is over, which then has allocated nothing. With
  /// `blocking` the caller is about to wait for it, so this waits a few microseconds for the peers.
  OperationPtr submit(CallPtr call, Attempt& attempt, LaunchPolicy policy, bool blocking,
                      std::optional<Time> timeout);

  /// Makes a call for a GPU: `launch` starts it on this thread, after a wait for the peers of at
  /// most `patience`. If they have agreed by then and all want an audit, it returns after that.
  void launchOnGpu(CallPtr call, FunctionRef<GpuLaunch()> launch, Time patience,
                   std::optional<Time> timeout,
                   std::optional<FunctionRef<SummaryPtr()>> summarise = {});

  /// Counts a call that is on the GPU already, and then waits at its gate.
  void follow(CallPtr call, const GpuLaunch& launched, Time patience);

  struct Recorded {
    std::shared_ptr<Channel> channel;
    CallPtr call;
  };

  /// Makes the calls of a CUDA graph, which `launch` starts all at once. There is at least one.
  static void replay(std::span<const Recorded> calls, FunctionRef<GpuLaunch()> launch,
                     Time patience);

  /// Runs `launch`, which starts all the calls that were `batched`.
  void endBatch(FunctionRef<GpuLaunch()> launch);

  /// Makes a call that `run` carries out on this thread, once the peers have agreed.
  void runBlocking(CallPtr call, FunctionRef<void()> run,
                   std::optional<Time> timeout = std::nullopt);

  /// See `Lane::allChoseGpu`.
  bool allChoseGpu();

  /// Waits for the collectives that this thread has made and not waited for.
  void awaitOwnCalls();

  /// The inner backend is unconnected, and `connection` is to be started when any member asks.
  void connectLate(std::shared_ptr<LateConnection> connection);

  /// After `connectLate`: asks all members to connect, and waits until this one has.
  void connect();

  /// Throws the operation's error. Returns false if it has not ended within `limit`.
  bool wait(Operation& operation, std::optional<Time> limit = std::nullopt);

  bool hasFailed();
  void raiseIfFailed();

  /// Whether it has failed, and the program has been given the report.
  bool errorSeen();

  /// Throws if the operation, which has ended, did so with a report.
  void raiseIfReported(const Operation& operation);

  void setHooks(BackendHooks hooks);

  struct Closed {
    bool failed = false;
    bool backendBusy = false;  ///< The inner backend is still busy with work that may never end.
    bool aborting = false;     ///< The job will abort it, once the peers can take that.
    ReportPtr unseen;          ///< One of this rank's calls failed, and the program never asked.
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

  /// A call that has been handed to a GPU, or is being.
  struct OnGpu {
    CallId callId;
    std::uint64_t launch = 0;  ///< From `Job::launches_`; 0 while it waits in a batch.
    std::uint64_t stream = 0;
    std::shared_ptr<GpuProgress> progress;
  };

  struct Posted {
    Channel* channel;
    CallId callId;
  };

  // The job passes on what its node has decided.
  void matched(const CallId& callId, Rank sender);
  void cleared(const CallId& callId);
  void ended(const CallId& callId, const ReportPtr& report);
  void failed(const ReportPtr& report);
  void connectRequested();
  void launchSoon();
  void watch(Time now);
  void watchInterrupt();
  void describe(Status& status);

  std::vector<CallId> awaitedFutures() const;
  static bool& insideCallback();
  static std::exception_ptr destroyedError();
  Lock enter();
  CallId post(Lock& lock, CallPtr call, std::optional<Time> timeout, const OperationPtr& operation);
  void poll(Lock& lock, bool listen);
  void gate(Lock& lock, const CallId& callId, Time patience);
  void spin(Lock& lock, const CallId& callId);
  bool await(Lock& lock, const CallId& callId, Time limit, bool interruptible,
             FunctionRef<bool()> done);
  void adopt(Lock& lock, const CallId& callId, const OperationPtr& operation, bool launched);
  void launch(Lock& lock, OperationPtr operation);
  bool conclude(Operation& operation);
  bool launchable() const;
  void launchReady(Lock& lock);
  void returned(const OperationPtr& operation, const std::exception_ptr& error, bool refused);
  void settleLater(OperationPtr operation);
  void settleBacklog();
  bool settle(Lock& lock, Operation& operation, bool mayBlock);
  void deliver(Lock& lock, const ReportPtr& report);
  [[noreturn]] void raise(Lock& lock, const ReportPtr& report);
  void raiseIfOver(Lock& lock);
  void raiseIfClosing(Lock& lock);
  void raiseAfterLaunch(Lock& lock, const std::exception_ptr& error, bool inDoubt);
  void awaitTurn(Lock& lock, const CallId& callId);
  void endTurn(const CallId& callId);
  void leaveLine(const CallId& callId);
  void admit(Lock& lock, const CallId& callId, Time patience);
  void enterGpu(const CallId& callId, std::uint64_t launch);
  void refused(Lock& lock, const CallId& callId, const std::exception_ptr& error, Time patience);
  static void withdraw(Lock& lock, std::span<const Posted> posted);
  bool mayConnect() const;
  bool connectBeforeLeaving(bool inError);
  void audit(Lock& lock, const CallId& callId, FunctionRef<SummaryPtr()> summarise);
  OnGpu* findOnGpu(const CallId& callId);
  void track(const CallId& callId, const GpuLaunch& launched);
  void untrack(const CallId& callId);
  void leftGpu(const CallId& callId, Time now);
  void pollGpuSoon();
  void pollGpu(Lock& lock);
  bool blocksGpu() const;
  void failLaterLaunches(Time now);
  void markReadyToAbort(Time now, bool leaving);
  void awaitCallbacks(Lock& lock);
  void drain(Lock& lock, bool inError);

  const std::shared_ptr<Job> job_;
  const Ranks members_;
  const Id group_;
  Lane* lane_;  ///< Null once closed.
  std::condition_variable changed_;
  std::map<CallId, OperationPtr> open_;
  RingBuffer<Queued> collectives_;
  std::deque<OperationPtr> transfers_;  ///< Matched, and to be launched in this order.
  std::deque<OperationPtr> unsettled_;
  Seq agreed_ = 0;    ///< Collectives below this have been approved,
  Seq released_ = 0;  ///< and those below this may be launched all the same.
  bool launching_ = false;
  bool launchScheduled_ = false;
  std::size_t sleepers_ = 0;  ///< Threads in `await`, which launch what is ready when they wake.
  std::size_t settlers_ = 0;
  std::size_t settling_ = 0;  ///< Operations that are over, but whose callbacks are not.
  std::size_t inFlight_ = 0;  ///< Operations that the inner backend has not returned.
  std::optional<CallId> oldestAtLastTick_;
  bool watchingInterrupt_ = false;
  RingBuffer<OnGpu> onGpu_;
  std::vector<OnGpu> polled_;  ///< The polling thread's own, kept for its memory.
  std::size_t sincePoll_ = 0;
  bool pollingGpu_ = false;
  bool connected_ = false;  ///< A collective has been enqueued.
  bool untracked_ = false;  ///< Something has been enqueued whose end cannot be learnt.
  bool ranAhead_ = false;   ///< A call failed that had been enqueued.
  bool reportDue_ = false;  ///< A transfer is invalid or does not fit, so a report is on its way.
  std::set<CallId> checkingValues_;  ///< Enqueued calls whose threads await the judge.
  bool ownCallFailed_ = false;
  bool told_ = false;  ///< The program has been given `failure_`, here or by another group.
  bool aborting_ = false;
  ReportPtr failure_;
  Time backendTimeout_;  ///< Forever once it has been dropped.
  bool timeoutDropped_ = false;
  BackendHooks hooks_;
  std::shared_ptr<LateConnection> connection_;
  bool connectRequested_ = false;
};

}  // namespace checked_nccl
