#include "runtime/job/job.hpp"

#include "core/base/hash.hpp"
#include "os/fork_guard.hpp"
#include "runtime/job/startup.hpp"

namespace checked_nccl {
namespace {

std::string shownName(const ChannelSpec& spec) {
  constexpr std::size_t kLongestName = 8;  // torch names some groups by a 40-digit hash.
  if (spec.description == "default_pg") {
    return "default";
  }
  const bool described = !spec.description.empty() && spec.description != "undefined";
  return described ? spec.description : spec.name.substr(0, kLongestName);
}

struct LiveJobs {
  std::mutex mutex;
  std::vector<std::weak_ptr<Job>> jobs;
};

std::vector<std::shared_ptr<Job>> liveJobs() {
  auto& live = perProcess<LiveJobs>();
  const std::scoped_lock lock(live.mutex);
  std::vector<std::shared_ptr<Job>> jobs;
  for (const std::weak_ptr<Job>& weak : live.jobs) {
    if (auto job = weak.lock()) {
      jobs.push_back(std::move(job));
    }
  }
  return jobs;
}

}  // namespace

Job::Job(Rank self, Settings settings) : rank_(self), monitor_(self, std::move(settings)) {
  if (monitor_.settings().policy.enforced()) {
    const Lock lock(monitor_);
    monitor_.attach(enforcer_.emplace(monitor_));
  }
}

std::shared_ptr<Job> Job::start(Rank self, Settings settings) {
  // In a forked child, the job's threads are missing and its descriptors have been closed.
  const std::shared_ptr<Job> job(new Job(self, std::move(settings)), [](Job* made) {
    if (!made->inherited()) {
      delete made;
    }
  });
  if (job->enforcer_) {
    const Lock lock(job->monitor_);
    job->enforcer_->setOwner(job);
  }
  auto& live = perProcess<LiveJobs>();
  const std::scoped_lock lock(live.mutex);
  std::erase_if(live.jobs, [](const auto& weak) { return weak.expired(); });
  live.jobs.push_back(job);
  return job;
}

void Job::meet(Store& store, const Ranks& members, Time timeout, Carriers carriers,
               std::optional<Startup> startup, std::optional<OptOut> optOut) {
  RendezvousRequest request = settings().rendezvousOf(members, rank_, timeout, carriers);
  request.startup = std::move(startup);
  request.optOut = std::move(optOut);
  request.announce = [this](Finding finding) { announceAlone(settings(), std::move(finding)); };
  Rendezvous rendezvous;
  try {
    rendezvous = checked_nccl::meet(store, request, &monitor_.network());
  } catch (const StartupFailure& failure) {
    if (!hasEnforcer()) {
      throw NotAllCame(failure.what());
    }
    raiseStartupFailure(settings(), failure);
  }
  const Lock lock(monitor_);
  for (const Rank rank : std::exchange(rendezvous.newcomers, {})) {
    monitor_.node().peers().meet(rank);
  }
  monitor_.noteRendezvous(rendezvous.id);
  rendezvous_ = std::move(rendezvous);
  timesOpened_.clear();
}

LanePolicy Job::policyOf(const ChannelSpec& spec) {
  LanePolicy policy = settings().policy;
  const Network& network = monitor_.network();
  const auto elsewhere = [&](Rank member) {
    return network.hostOf(member) != network.hostOf(rank_);
  };
  // On one host the gate is cheap, and lets every rank raise at the faulty call.
  if (!settings().launchIsSet && spec.device == "cuda" &&
      std::ranges::any_of(spec.members, elsewhere)) {
    policy.launch = LaunchPolicy::Predict;
  } else if (policy.predicts() && spec.device.empty()) {
    policy.launch = LaunchPolicy::Defer;
  }
  return policy;
}

std::shared_ptr<Channel> Job::open(const ChannelSpec& spec) {
  return monitor_.run([&](Lock&) {
    if (monitor_.over()) {  // Its monitor has stopped, so no wait would ever end.
      throw std::runtime_error(
          "checked_nccl: cannot make a group in a job whose groups have all been destroyed");
    }
    // torch reuses some names once their groups are destroyed.
    const std::uint64_t count = timesOpened_[hashOf(spec.name, spec.members, spec.device)]++;
    const Id group = hashOf(rendezvous_.id, spec.name, spec.members, count);
    Lane& lane = monitor_.node().open(
        {hashOf(group, spec.device), group, shownName(spec), spec.members,
         std::min(spec.timeout, settings().longestTimeout), spec.checkCreation ? spec.name : "",
         spec.device, settings().longestTimeout, policyOf(spec), monitor_.traces().began()},
        monotonicNow());
    auto channel = std::make_shared<Channel>(shared_from_this(), monitor_,
                                             enforcer_ ? &*enforcer_ : nullptr, lane, spec.timeout);
    monitor_.add(lane, channel);
    return channel;
  });
}

CallPtr Job::noteCreation(const std::string& name, Ranks members) {
  auto call = std::make_shared<const Call>(
      Call{.op = Op::NewGroup, .creation = {std::move(members)}, .site = interpreter().site()});
  monitor_.run([&](Lock&) { monitor_.node().own().noteCreation(name, call); });
  return call;
}

std::shared_ptr<void> Job::noteConnecting() {
  const auto count = [job = shared_from_this()](int change) {
    job->monitor_.runInBackground(
        [&](Lock&) { job->monitor_.node().own().countConnecting(change); });
  };
  count(1);
  return {this, [count](void*) { count(-1); }};
}

void Job::announce(Finding finding) {
  monitor_.run([&](Lock&) { monitor_.node().announcer().announce(std::move(finding)); });
}

std::string Job::stats() {
  return monitor_.run([&](Lock&) {
    return renderStats(rank_, monitor_.node().lanes().traces(), settings().suppressed(),
                       monitor_.reporter().repeats());
  });
}

void Job::dropModel(const std::string& name) {
  if (!inherited()) {
    monitor_.run([&](Lock&) { monitor_.node().own().models().drop(name); });
  }
}

bool Job::exit(const std::optional<Raised>& raised) {
  std::vector<std::shared_ptr<Channel>> channels;
  monitor_.run([&](Lock& lock) {
    for (const auto& [id, listener] : monitor_.listeners()) {
      channels.push_back(std::static_pointer_cast<Channel>(listener));
    }
    for (const std::shared_ptr<Channel>& channel : channels) {
      if (!raised) {
        channel->cpu().awaitCallbacks(lock);
      }
    }
    // In this order, it drops an exception that closed a lane and was caught further out.
    monitor_.node().own().noteRaised(raised);
    monitor_.node().own().noteExiting();
  });
  bool unseen = false;
  for (const std::shared_ptr<Channel>& channel : channels) {
    unseen = channel->close(raised).unseen != nullptr || unseen;
  }
  return unseen;
}

bool Job::exitAll(const std::optional<Raised>& raised) {
  bool unseen = false;
  for (const std::shared_ptr<Job>& job : liveJobs()) {
    unseen = job->exit(raised) || unseen;
  }
  // A worker that needs the interpreter, to drop a tensor say, must get it before it shuts down.
  Threads::awaitIdle(std::chrono::milliseconds(300));
  return unseen;
}

void Job::giveUpAll(const std::string& why) {
  for (const std::shared_ptr<Job>& job : liveJobs()) {
    job->monitor_.runInBackground([&](Lock&) { job->monitor_.failInternally(why); });
  }
}

void Job::announceAll(const Raised& raised) {
  for (const std::shared_ptr<Job>& job : liveJobs()) {
    const Lock lock(job->monitor_);
    job->monitor_.node().own().noteExiting();
    job->monitor_.node().own().noteRaised(raised);
  }
}

}  // namespace checked_nccl
