#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/node.hpp"
#include "runtime/channel/channel.hpp"
#include "runtime/monitor/errands.hpp"
#include "runtime/monitor/reporter.hpp"
#include "transport/rendezvous.hpp"

namespace checked_nccl {

struct ChannelSpec {
  std::string name;  ///< torch's name for the group.
  std::string description;
  std::string device;  ///< Empty for the lane in which members agree to make a group.
  Ranks members;
  Time timeout = kForever;
  bool checkCreation = false;  ///< Call 0 is to be the `new_group`, from `claim`.
};

/// This process's part in one job: its node, its network, and the lock that guards them both.
///
/// It lasts until its last channel closes. Thread-safe.
class Job final : public std::enable_shared_from_this<Job>, private Environment {
 public:
  static std::shared_ptr<Job> start(Rank self, Settings settings);

  /// Closes every job of this process. Returns whether a call failed without the program asking.
  static bool exitAll(const std::optional<Raised>& raised);

  /// Lets the peers know that the program has raised, while its other threads keep it alive.
  static void announceAll(const Raised& raised);

  Job(Rank self, Settings settings);

  const Settings& settings() const { return settings_; }
  Rank rank() const { return node_.self(); }
  bool inherited() const;
  bool over();

  /// The same on every rank, and new each time that the ranks meet.
  std::uint64_t meetingId();

  /// Learns how to reach `members`, who must all do the same.
  void meet(Store& store, const Ranks& members, Time timeout, Carriers carriers = {});

  /// Where a Gloo beside NCCL is to listen. Empty if that is left to it.
  std::string glooAddress();

  std::shared_ptr<Channel> open(const ChannelSpec& spec);

  /// Records a `new_group` call, also of a group that this rank is not in.
  CallPtr noteCreation(const std::string& name, Ranks members);

  /// This rank's recent calls, and its totals as JSON.
  TraceFile trace();
  std::string stats();

  Network::Footprint footprint() const { return network_.footprint(); }

  void setModel(ModelState model);
  void dropModel(const std::string& name);

 private:
  friend class Channel;
  using Lock = std::unique_lock<std::mutex>;

  struct Event {
    enum class Type : std::uint8_t { Matched, Held, ValuesCleared, Ended, Failed, Connect } type;
    CallId callId;
    Rank sender = kAnyRank;
    ReportPtr report;
  };

  void send(Rank to, const Message& message) override;
  void wake(Rank rank) override { network_.wake(rank); }
  std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others) override;
  std::uint64_t hostOf(Rank rank) override { return network_.hostOf(rank); }
  bool reachable(Rank rank) override { return network_.reachable(rank); }
  void matched(const CallId& callId, Rank sender) override;
  void held(const CallId& callId) override { events_.push_back({Event::Type::Held, callId}); }
  void cleared(const CallId& callId) override;
  void ended(const CallId& callId, const ReportPtr& report) override;
  void failed(Id lane, const ReportPtr& report) override;
  void connectBackend(Id lane) override { events_.push_back({Event::Type::Connect, {lane}}); }
  void publish(const ReportPtr& report, bool author) override;
  void notice(const std::string& text) override { notices_.push_back(text); }
  std::optional<ThreadSample> sampleThreads() override;
  void complete(Status& status) override;
  std::uint64_t random() override;

  Lock enter();
  Network::Handlers handlers();
  TraceFile trace(const char* reason);

  /// Runs one step of the node on the monitor thread.
  template <typename Step>
  void monitor(Step step);
  void tick(Time now);

  /// Starts the aborts that have been asked for, each after `delay`.
  void startAborts(Time delay);

  /// Acts on what the node has decided. `active` is a channel whose caller will do the launching.
  void dispatch(Lock& lock, const Channel* active = nullptr);

  /// Removes a closed channel and releases the lock. After the last, the job ends.
  void forget(Lock& lock, Id lane);
  void abandonProcess(const ReportPtr& report, const std::string& why);
  bool exit(const std::optional<Raised>& raised);
  void yieldToTermination();

  const Settings settings_;
  const unsigned generation_;
  Reporter reporter_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Node node_;
  std::map<Id, std::shared_ptr<Channel>> channels_;
  std::uint64_t meeting_ = 0;
  std::uint64_t firstMeeting_ = 0;  ///< Names the job in its traces.
  std::string glooAddress_;
  std::unordered_map<std::uint64_t, std::uint64_t> timesOpened_;
  std::vector<Event> events_;
  std::vector<std::pair<ReportPtr, bool>> published_;
  std::vector<std::string> notices_;
  std::vector<std::uint64_t> reports_;  ///< The ids of all that were published.
  std::uint64_t launches_ = 0;
  std::unordered_set<std::int64_t> callers_;
  std::size_t waitingCallbacks_ = 0;
  std::map<std::string, ModelState> models_;
  std::deque<std::string> droppedModels_;
  std::optional<ThreadSample> sample_;
  std::uint64_t sampledActivity_ = 0;
  Time sampledAt_{};
  bool sampling_ = false;
  std::optional<Time> hurriedUntil_;  ///< One deadline for all the groups that an error closes.
  std::vector<std::function<void()>> aborts_;
  Errands errands_;
  std::optional<Time> dieAt_;
  bool abandoned_ = false;
  bool over_ = false;

  Network network_;  ///< Last, so that its thread starts after the rest and stops before it.
};

}  // namespace checked_nccl
