#pragma once

#include <unordered_map>

#include "runtime/channel/channel.hpp"

namespace checked_nccl {

struct ChannelSpec {
  std::string name;  ///< torch's name for the group.
  std::string description;
  std::string device;  ///< Empty for the lane in which members agree to make a group.
  Ranks members;
  Time timeout = kForever;
  bool checkCreation = false;  ///< Call 0 is to be the `new_group`, from `claim`.
};

/// This process's part in one job, as the program sees it: it meets the other ranks and opens
/// channels. It lasts until its last channel closes. Thread-safe.
class Job final : public std::enable_shared_from_this<Job> {
 public:
  static std::shared_ptr<Job> start(Rank self, Settings settings);

  /// Closes every job of this process. Returns whether a call failed without the program asking.
  static bool exitAll(const std::optional<Raised>& raised);

  /// Lets the peers know that the program has raised, while its other threads keep it alive.
  static void announceAll(const Raised& raised);

  /// A part of the checker has failed, and with it every job of this process.
  static void giveUpAll(const std::string& why);

  Job(Rank self, Settings settings);

  const Settings& settings() const { return monitor_.settings(); }
  bool hasEnforcer() const { return enforcer_.has_value(); }
  Rank rank() const { return rank_; }
  bool inherited() const { return monitor_.inherited(); }
  bool over() {
    return inherited() || monitor_.run([&](Lock&) { return monitor_.over(); });
  }

  /// Learns how to reach `members`, who must all do the same. `startup` is for a whole job.
  void meet(Store& store, const Ranks& members, Time timeout, Carriers carriers = {},
            std::optional<Startup> startup = {}, std::optional<OptOut> optOut = {});

  /// The same on every rank, and new each time that the ranks meet.
  std::uint64_t rendezvousId() {
    return monitor_.run([&](Lock&) { return rendezvous_.id; });
  }

  /// Where a Gloo beside NCCL is to listen. Empty if that is left to it.
  std::string glooAddress() {
    return monitor_.run([&](Lock&) { return rendezvous_.glooAddress; });
  }

  /// Throws if the job is over.
  std::shared_ptr<Channel> open(const ChannelSpec& spec);

  /// Records a `new_group` call, also of a group that this rank is not in.
  CallPtr noteCreation(const std::string& name, Ranks members);

  /// The peers do not count the time for which the result is held, since NCCL is connecting.
  std::shared_ptr<void> noteConnecting();

  void announce(Finding finding);

  /// Closes every channel. Returns whether a call failed without the program asking.
  bool exit(const std::optional<Raised>& raised);

  /// This rank's recent calls, and its totals as JSON.
  TraceFile trace() {
    return monitor_.run([&](Lock&) { return monitor_.traces().onRequest(); });
  }
  std::string stats();
  OpenFutures& futures() { return monitor_.futures(); }
  Network::Footprint footprint() { return monitor_.network().footprint(); }

  void dropModel(const std::string& name);

 private:
  LanePolicy policyOf(const ChannelSpec& spec);

  const Rank rank_;
  std::optional<Enforcer> enforcer_;  ///< Before the monitor, whose thread must stop first.
  Monitor monitor_;
  // Guarded by the monitor's lock.
  Rendezvous rendezvous_;
  std::unordered_map<std::uint64_t, std::uint64_t> timesOpened_;
};

}  // namespace checked_nccl
