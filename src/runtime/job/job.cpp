#include "runtime/job/job.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "os/exit_handler.hpp"
#include "os/fork_guard.hpp"
#include "os/signals.hpp"
#include "os/workers.hpp"
#include "runtime/process/interpreter.hpp"
#include "runtime/process/unlocked.hpp"
#include "transport/host.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kSampleLife = 1s;
constexpr Time kTerminationHold = 1500ms;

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

std::shared_ptr<Job> Job::start(Rank self, Settings settings) {
  // In a forked child, the job's threads are missing and its descriptors have been closed.
  const std::shared_ptr<Job> job(new Job(self, std::move(settings)), [](Job* made) {
    if (!made->inherited()) {
      delete made;
    }
  });
  auto& live = perProcess<LiveJobs>();
  const std::scoped_lock lock(live.mutex);
  std::erase_if(live.jobs, [](const auto& weak) { return weak.expired(); });
  live.jobs.push_back(job);
  return job;
}

Job::Job(Rank self, Settings settings)
    : settings_(std::move(settings)),
      generation_(forkGeneration()),
      reporter_(settings_.reportDir),
      node_(*this, self, {settings_.sites, settings_.stall}),
      network_(self, hostIdentity(networkIdentity(), settings_.hostLabel), Node::kTick,
               handlers()) {}

bool Job::inherited() const { return generation_ != forkGeneration(); }

bool Job::over() {
  if (inherited()) {
    return true;
  }
  const Lock lock(mutex_);
  return over_;
}

std::uint64_t Job::meetingId() {
  const Lock lock(mutex_);
  return meeting_;
}

std::string Job::glooAddress() {
  const Lock lock(mutex_);
  return glooAddress_;
}

template <typename Step>
void Job::monitor(Step step) {
  Lock lock(mutex_);
  try {
    step(monotonicNow());
    dispatch(lock);
  } catch (const std::exception& error) {
    printLine(cat("checked_nccl: internal error, please report it: ", printable(error.what())));
  }
  changed_.notify_all();
}

Network::Handlers Job::handlers() {
  return {.message =
              [this](Rank from, const Message& message) {
                if (std::holds_alternative<Farewell>(message)) {
                  termination::hold();
                }
                monitor([&](Time now) { node_.receive(from, message, now); });
              },
          .board =
              [this](Id lane, std::shared_ptr<void> memory, std::size_t bytes) {
                monitor([&](Time now) {
                  node_.attachBoard(lane, std::move(memory), bytes, now);
                  if (const auto found = channels_.find(lane); found != channels_.end()) {
                    found->second->changed_.notify_all();
                  }
                });
              },
          .gone =
              [this](Rank rank) {
                termination::hold();
                monitor([&](Time now) { node_.peerGone(rank, now); });
              },
          .woken = [this] { monitor([&](Time now) { node_.poll(now); }); },
          .tick = [this] { monitor([&](Time now) { tick(now); }); },
          .lost = printLine};
}

void Job::tick(Time now) {
  node_.tick(now);
  for (const auto& [id, channel] : channels_) {
    channel->watch(now);
    channel->watchInterrupt();
  }
  if (!aborts_.empty() && now >= node_.abortsHeldUntil() && !errands_.pending(now)) {
    startAborts({});
  }
  if (termination::requested() && !dieAt_) {
    dieAt_ = now + kTerminationHold;
  }
  if (abandoned_ && ((node_.farewellHeard() && !errands_.pending(now)) || now >= dieAt_)) {
    ::_exit(process_exit::kStatus);
  }
  if (dieAt_ && now >= *dieAt_) {
    yieldToTermination();
  }
}

void Job::startAborts(Time delay) {
  for (std::function<void()>& abort : std::exchange(aborts_, {})) {
    auto task = [abort = std::move(abort), delay] {
      std::this_thread::sleep_for(delay);
      abort();
    };
    if (delay < kForever / 2) {
      Workers::instance().run(std::move(task));
    } else {
      // One that is never due is still kept, since the last to let go of a backend would abort it.
      // It is no task for a worker, whose end is waited for.
      std::thread(std::move(task)).detach();
    }
  }
}

void Job::yieldToTermination() {
  if (termination::requested() && !reporter_.printAll()) {
    Ranks gone = node_.knownRanks();
    std::erase_if(gone, [&](Rank other) { return node_.departure(other) == nullptr; });
    printLine(cat("checked_nccl: notice: rank ", rank(), " was terminated after ", rankList(gone),
                  " had ended"));
  }
  termination::release();
}

void Job::abandonProcess(const ReportPtr& report, const std::string& why) {
  if (!std::exchange(abandoned_, true)) {
    printLine(cat("checked_nccl: rank ", rank(),
                  " has not seen this error, and is probably blocked ",
                  "behind the operation. Ending it with status ", process_exit::kStatus, " ", why));
    node_.noteDelivered(report);
    node_.noteExiting();
    node_.sayFarewell();
    dieAt_ = monotonicNow() + Node::kFarewellLimit;
  }
}

void Job::dispatch(Lock& lock, const Channel* active) {
  for (std::size_t i = 0; i < events_.size(); ++i) {  // Acting on one can add more.
    const Event event = events_[i];
    const auto found = channels_.find(event.callId.lane);
    if (found == channels_.end()) {
      continue;
    }
    Channel& channel = *found->second;
    if (event.type == Event::Type::Matched) {
      channel.matched(event.callId, event.sender);
    } else if (event.type == Event::Type::Held) {
      channel.changed_.notify_all();
    } else if (event.type == Event::Type::ValuesCleared) {
      channel.cleared(event.callId);
    } else if (event.type == Event::Type::Ended) {
      channel.ended(event.callId, event.report);
    } else if (event.type == Event::Type::Connect) {
      channel.connectRequested();
    } else {
      channel.failed(event.report);
    }
  }
  // Only now, so that nothing is launched that a later event of the same step has ended.
  for (const Event& event : events_) {
    const auto found = channels_.find(event.callId.lane);
    if (found != channels_.end() && found->second.get() != active) {
      found->second->launchSoon();
    }
  }
  events_.clear();
  if (published_.empty() && notices_.empty()) {
    return;
  }
  const auto published = std::exchange(published_, {});
  const auto notices = std::exchange(notices_, {});
  if (!published.empty() && !settings_.reportDir.empty()) {
    reporter_.attach(trace("finding"));
  }
  lock.unlock();
  std::ranges::for_each(notices, printLine);
  for (const auto& [report, author] : published) {
    reporter_.save(report);
    if (author && report->urgent) {
      reporter_.print(report);
    }
  }
  lock.lock();
}

void Job::send(Rank to, const Message& message) { network_.send(to, message); }

std::shared_ptr<void> Job::shareBoard(Id lane, std::size_t bytes, const Ranks& others) {
  return network_.shareBoard(lane, bytes, others);
}

void Job::matched(const CallId& callId, Rank sender) {
  events_.push_back({Event::Type::Matched, callId, sender});
}

void Job::cleared(const CallId& callId) { events_.push_back({Event::Type::ValuesCleared, callId}); }

void Job::ended(const CallId& callId, const ReportPtr& report) {
  events_.push_back({Event::Type::Ended, callId, kAnyRank, report});
}

void Job::failed(Id lane, const ReportPtr& report) {
  events_.push_back({Event::Type::Failed, {lane}, kAnyRank, report});
}

void Job::publish(const ReportPtr& report, bool author) {
  published_.emplace_back(report, author);
  if (std::ranges::count(reports_, report->id) == 0) {
    reports_.push_back(report->id);
  }
}

std::uint64_t Job::random() { return randomNumber(); }

std::optional<ThreadSample> Job::sampleThreads() {
  // A sample from before the last call or wait could lack a thread that was started just then.
  const Time age = monotonicNow() - sampledAt_;
  const bool current = sampledActivity_ == node_.activity();
  if ((!current || age > kSampleLife / 4) && !std::exchange(sampling_, true)) {
    Workers::instance().run([self = shared_from_this(), activity = node_.activity()] {
      std::optional<ThreadSample> sample = interpreter().sampleThreads();
      const Lock lock(self->mutex_);
      self->sample_ = std::move(sample);
      self->sampledActivity_ = activity;
      self->sampledAt_ = monotonicNow();
      self->sampling_ = false;
    });
  }
  std::optional<ThreadSample> sample = current && age < kSampleLife ? sample_ : std::nullopt;
  if (sample) {
    for (ThreadState& thread : sample->threads) {
      thread.madeCalls = callers_.contains(thread.id);
    }
  }
  return sample;
}

void Job::complete(Status& status) {
  std::size_t settling = 0;
  for (const auto& [id, channel] : channels_) {
    channel->describe(status);
    settling += channel->settling_;
  }
  std::ranges::stable_sort(status.queue, {}, &Wait::launch);
  status.busy = status.busy || settling > waitingCallbacks_;
  for (const auto& [name, model] : models_) {
    status.models.push_back(model);
  }
}

void Job::meet(Store& store, const Ranks& members, Time timeout, Carriers carriers) {
  const Meeting meeting =
      checked_nccl::meet(store, settings_.meetingOf(members, rank(), timeout, carriers), &network_);
  const Lock lock(mutex_);
  meeting_ = meeting.id;
  glooAddress_ = meeting.glooAddress;
  firstMeeting_ = firstMeeting_ != 0 ? firstMeeting_ : meeting_;
  timesOpened_.clear();
  for (const Rank rank : meeting.newcomers) {
    node_.meet(rank);
  }
}

std::shared_ptr<Channel> Job::open(const ChannelSpec& spec) {
  Lock lock(mutex_);
  // torch reuses some names once their groups are destroyed.
  const std::uint64_t count = timesOpened_[hashOf(spec.name, spec.members, spec.device)]++;
  const Id group = hashOf(meeting_, spec.name, spec.members, count);
  const Id id = hashOf(group, spec.device);
  Lane& lane = node_.open(
      {id, group, shownName(spec), spec.members, std::min(spec.timeout, settings_.longestTimeout),
       spec.checkCreation ? spec.name : "", spec.device},
      monotonicNow());
  auto channel = std::make_shared<Channel>(shared_from_this(), lane, spec.timeout);
  channels_[id] = channel;
  for (const Rank member : lane.watched()) {
    network_.watch(member);
  }
  dispatch(lock);
  return channel;
}

CallPtr Job::noteCreation(const std::string& name, Ranks members) {
  auto call = std::make_shared<const Call>(
      Call{.op = Op::NewGroup, .creation = {std::move(members)}, .site = interpreter().site()});
  const Lock lock(mutex_);
  node_.noteCreation(name, call);
  return call;
}

TraceFile Job::trace(const char* reason) {
  const TraceHeader header{.job = firstMeeting_,
                           .rank = rank(),
                           .worldSize = node_.knownRanks().size(),
                           .host = hostName(),
                           .reason = reason,
                           .reports = reports_,
                           .now = monotonicNow(),
                           .sinceEpoch = std::chrono::system_clock::now().time_since_epoch()};
  return {cat("trace-", std::hex, header.job, "-rank", std::dec, rank(), ".json"),
          renderTrace(header, node_.traces())};
}

Job::Lock Job::enter() {
  if (inherited()) {
    throw std::runtime_error(
        "checked_nccl: this group belongs to the parent process, so a forked child cannot use it");
  }
  return Lock(mutex_);
}

TraceFile Job::trace() {
  const Lock lock = enter();
  return trace("request");
}

std::string Job::stats() {
  const Lock lock = enter();
  return renderStats(rank(), node_.traces());
}

void Job::setModel(ModelState model) {
  if (!inherited()) {
    const Lock lock(mutex_);
    ModelState& slot = models_[model.name];
    slot = std::move(model);
  }
}

/// A rank that has left its training function still owes its peers the counts of its model.
void Job::dropModel(const std::string& name) {
  constexpr std::size_t kMostDroppedKept = 4;
  if (inherited()) {
    return;
  }
  const Lock lock(mutex_);
  if (const auto found = models_.find(name); found != models_.end()) {
    found->second.unused.clear();
    found->second.twice.clear();
    droppedModels_.push_back(name);
  }
  if (droppedModels_.size() > kMostDroppedKept) {
    models_.erase(droppedModels_.front());
    droppedModels_.pop_front();
  }
}

void Job::forget(Lock& lock, Id lane) {
  channels_.erase(lane);
  attemptUnlocked(lock, [&] { errands_.await(); });
  if (!channels_.empty() || std::exchange(over_, true)) {
    lock.unlock();
    return;
  }
  node_.sayFarewell();
  changed_.wait_for(lock, Node::kFarewellLimit,
                    [&] { return node_.farewellHeard() && network_.flushed() && aborts_.empty(); });
  startAborts(node_.abortsHeldUntil() - monotonicNow());
  if ((settings_.traceAtExit || node_.leavesInError()) && !settings_.reportDir.empty()) {
    reporter_.save(trace(reports_.empty() ? "exit" : "finding"));
  }
  lock.unlock();
  network_.stop();
  const std::scoped_lock again(mutex_);
  yieldToTermination();
}

bool Job::exit(const std::optional<Raised>& raised) {
  Lock lock(mutex_);
  const auto channels = channels_;
  for (const auto& [id, channel] : channels) {
    if (!raised) {
      channel->awaitCallbacks(lock);
    }
  }
  node_.noteExiting();
  node_.noteRaised(raised);
  lock.unlock();
  bool unseen = false;
  for (const auto& [id, channel] : channels) {
    unseen = channel->close(raised).unseen || unseen;
  }
  return unseen;
}

bool Job::exitAll(const std::optional<Raised>& raised) {
  constexpr Time kWorkersLimit = 300ms;
  bool unseen = false;
  for (const std::shared_ptr<Job>& job : liveJobs()) {
    unseen = job->exit(raised) || unseen;
  }
  // A worker that needs the interpreter, to drop a tensor say, must get it before it shuts down.
  Workers::instance().awaitIdle(kWorkersLimit);
  return unseen;
}

void Job::announceAll(const Raised& raised) {
  for (const std::shared_ptr<Job>& job : liveJobs()) {
    const Lock lock(job->mutex_);
    job->node_.noteExiting();
    job->node_.noteRaised(raised);
  }
}

}  // namespace checked_nccl
