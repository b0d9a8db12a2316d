#pragma once

#include <atomic>
#include <memory>

#include "os/mutex.hpp"
#include "os/threads.hpp"
#include "runtime/monitor/debug_log.hpp"
#include "runtime/monitor/status_server.hpp"
#include "runtime/monitor/thread_sampler.hpp"
#include "runtime/monitor/trace_saver.hpp"
#include "runtime/process/settings.hpp"

namespace checked_nccl {

/// Counts the futures that one job has given out and not completed. A callback on one may make a
/// call in another job of this process, which that job has no other way to foresee. Thread-safe.
class OpenFutures {
 public:
  /// Counts one for as long as the result is kept.
  std::shared_ptr<void> add() {
    ++*own_;
    ++inProcess();
    return {own_.get(), [own = own_](void*) {
              --inProcess();
              --*own;
            }};
  }

  bool anyElsewhere() const { return inProcess() > *own_; }

 private:
  static std::atomic<long>& inProcess() {
    static std::atomic<long> count = 0;
    return count;
  }

  const std::shared_ptr<std::atomic<long>> own_ = std::make_shared<std::atomic<long>>();
};

class Monitor;

/// Holds a job's lock, and acts on the node's events before it lets go.
///
/// A function that takes a `Lock&` may drop the lock for a while, and so may come back to a lane
/// that has failed or closed. No other function drops it.
class Lock {
 public:
  /// Throws in a forked child.
  explicit Lock(Monitor& monitor);
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock();

  /// Runs `work` without the lock, and returns what it threw.
  [[nodiscard]] std::exception_ptr without(FunctionRef<void()> work);
  /// The same for work of the checker's own, where an exception is an internal error.
  void unlocked(FunctionRef<void()> work);
  void wait(std::condition_variable& changed, Time limit);
  void pollUntil(Time limit, FunctionRef<bool()> done);

 private:
  Monitor& monitor_;
  /// Dropping an error from Python takes the GIL, so each is kept until the lock is free.
  std::vector<std::exception_ptr> errors_;
};

/// The program's end of a lane, as the monitor sees it. No method may block.
class LaneListener : public std::enable_shared_from_this<LaneListener> {
 public:
  virtual ~LaneListener() = default;
  virtual void handle(const Event& event) = 0;

  /// The events of one step have all been handled, so calls that they made ready may start.
  virtual void afterEvents() = 0;
  virtual void tick(Time now) = 0;
  virtual void describe(Status& status) = 0;

  /// Whether the address lies in the future of one of the lane's open calls.
  virtual bool hasFutureAt(std::uintptr_t address) const = 0;
};

/// The job's `Enforcer`, as the monitor sees it.
class JobListener {
 public:
  virtual ~JobListener() = default;

  virtual void raise(Lock& lock, const ReportPtr& report) = 0;
  virtual void notePeerLeft() = 0;
  virtual void tick(Time now) = 0;
  virtual void describe(Status& status) = 0;
  virtual void end(Lock& lock) = 0;
};

/// Runs a job's node in a real process: it has the lock that guards the node, and the network whose
/// thread feeds it. It lasts until its last lane closes.
///
/// Unless a method says otherwise, its caller holds the lock.
class Monitor final : private Environment {
 public:
  Monitor(Rank self, Settings settings);

  // These need no lock.

  const Settings& settings() const { return settings_; }
  Rank rank() { return node_.peers().self(); }
  Mutex& mutex() { return mutex_; }
  Network& network() { return network_; }
  OpenFutures& futures() { return futures_; }

  /// Whether this is a forked child of the process that made the job.
  bool inherited() const;

  /// Runs `work` under the lock, for the program. A broken invariant is raised as a report, or else
  /// gives an empty result.
  template <typename Work>
  auto run(const Work& work) {
    Lock lock(*this);
    try {
      return work(lock);
    } catch (const BrokenInvariant& error) {
      const ReportPtr report = failInternally(error.what());
      if (enforcer_ != nullptr) {
        enforcer_->raise(lock, report);
      }
      return decltype(work(lock))();
    }
  }

  /// The same on a thread of the checker's or the backend's, where any exception is our own fault.
  void runInBackground(FunctionRef<void(Lock&)> work);

  // These need it.

  [[gnu::hot]] Node& node() {
    INVARIANT(mutex_.held());
    return node_;
  }
  Reporter& reporter() { return *reporter_; }
  TraceSaver& traces() { return traces_; }
  const std::map<Id, std::shared_ptr<LaneListener>>& listeners() const { return listeners_; }
  bool over() const { return over_; }

  void attach(JobListener& enforcer) { enforcer_ = &enforcer; }
  void add(Lane& lane, std::shared_ptr<LaneListener> listener);

  /// After the last lane, this sends its final status and ends the job.
  void remove(Lock& lock, Id lane);

  /// Passes on the node's events. The caller of `active` will launch that lane's ready calls.
  void dispatch(const LaneListener* active = nullptr) {
    if (!events_.empty()) [[unlikely]] {
      handleEvents(active);
    }
  }

  void noteCall(const CallId& id, const Call& call);

  /// One deadline for all the lanes that one error closes.
  Time drainDeadline(Time now);

  ReportPtr failInternally(const std::string& what);
  /// Runs a step of the checker's own, where an exception is an internal error.
  void attempt(FunctionRef<void()> step);

  /// The job is named after its first rendezvous.
  void noteRendezvous(std::uint64_t id);

  /// For CHECKED_NCCL_DEBUG. It writes at once, so that a crash loses no line.
  template <typename... Parts>
  void log(const Parts&... parts) {
    if (settings_.debug) [[unlikely]] {
      write(parts...);
    }
  }

 private:
  template <typename... Parts>
  [[gnu::cold, gnu::noinline]] void write(const Parts&... parts) {
    const double now = std::chrono::duration<double>(monotonicNow()).count();
    printLine(printable(
        cat("checked_nccl: debug: rank ", rank(), " at ", std::to_string(now), ": ", parts...)));
  }

  void send(Rank to, const Message& message) override;
  void wake(Rank rank) override { network_.wake(rank); }
  std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others) override {
    return network_.shareBoard(lane, bytes, others);
  }
  std::uint64_t hostOf(Rank rank) override { return network_.hostOf(rank); }
  bool reachable(Rank rank) override { return network_.reachable(rank); }
  void notify(Event event) override { events_.push_back(std::move(event)); }
  ReportPtr publish(Finding finding) override;
  std::optional<ThreadSample> sampleThreads() override {
    return sampler_.recent(node_.own().activity(), node_.lanes().anyOnGpu());
  }
  void complete(Status& status) override;

  Network::Handlers handlers();
  void onMonitor(FunctionRef<void(Time)> step);
  void handleEvents(const LaneListener* active);
  void tick(Time now);
  void accountForRules(Lock& lock);

  const Settings settings_;
  const unsigned generation_;
  Mutex mutex_;
  std::shared_ptr<void> threads_ = Threads::reserve();
  Node node_;
  std::vector<Event> events_;
  std::map<Id, std::shared_ptr<LaneListener>> listeners_;
  const std::shared_ptr<Reporter> reporter_ = std::make_shared<Reporter>(settings_.reportDir);
  ThreadSampler sampler_;
  OpenFutures futures_;
  JobListener* enforcer_ = nullptr;
  TraceSaver traces_{settings_, node_, *reporter_};
  StatusServer statusServer_{node_, network_};
  std::optional<Time> drainDeadline_;
  bool over_ = false;
  Network network_;  ///< Last, so that its thread starts after the rest and stops before it.
};

}  // namespace checked_nccl
