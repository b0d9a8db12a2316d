#include "runtime/monitor/monitor.hpp"

#include <boost/scope/defer.hpp>

#include "core/base/hash.hpp"
#include "core/base/timing.hpp"
#include "os/fork_guard.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

[[gnu::hot]] Lock::Lock(Monitor& monitor) : monitor_(monitor) {
  if (monitor.inherited()) {
    throw std::runtime_error(
        "checked_nccl: this group belongs to the parent process, so a forked child cannot use it");
  }
  monitor.mutex().lock();
}

[[gnu::hot]] Lock::~Lock() {
  monitor_.dispatch();
  monitor_.mutex().unlock();
}

[[gnu::hot]] std::exception_ptr Lock::without(FunctionRef<void()> work) {
  monitor_.dispatch();
  try {
    monitor_.mutex().unlock();
    const boost::scope::defer_guard relock([&] { monitor_.mutex().lock(); });
    work();
    return nullptr;
  } catch (const BrokenInvariant& error) {
    monitor_.failInternally(error.what());
    return errors_.emplace_back(std::current_exception());
  } catch (const std::exception&) {
    return errors_.emplace_back(std::current_exception());
  }
}

void Lock::unlocked(FunctionRef<void()> work) {
  if (const std::exception_ptr error = without(work)) {
    std::string why;
    std::ignore = without([&] { why = firstLineOf(error); });
    monitor_.failInternally(why);
  }
}

void Lock::pollUntil(Time limit, FunctionRef<bool()> done) {
  for (const Time end = monotonicNow() + limit; !done() && monotonicNow() < end;) {
    unlocked([] { sleepFor(std::chrono::milliseconds(1)); });
  }
}

void Lock::wait(std::condition_variable& changed, Time limit) {
  monitor_.dispatch();
  monitor_.mutex().wait(changed, limit);
}

Monitor::Monitor(Rank self, Settings settings)
    : settings_(std::move(settings)),
      generation_(forkGeneration()),
      node_(*this, self, settings_.stall),
      network_(self, hostIdentity(networkIdentity(), settings_.hostLabel), kTick, handlers()) {}

[[gnu::hot]] bool Monitor::inherited() const { return generation_ != forkGeneration(); }

Network::Handlers Monitor::handlers() {
  const auto message = [this](Rank from, const Message& content) {
    onMonitor([&](Time now) {
      if (enforcer_ != nullptr && std::holds_alternative<FinalStatus>(content)) {
        enforcer_->notePeerLeft();
      }
      log("got ", content, " from rank ", from);
      node_.receive(from, content, now);
    });
  };
  const auto board = [this](Id lane, std::shared_ptr<void> memory, std::size_t bytes) {
    onMonitor([&](Time now) { node_.attachBoard(lane, std::move(memory), bytes, now); });
  };
  const auto gone = [this](Rank rank, bool hostLost) {
    onMonitor([&](Time now) {
      if (enforcer_ != nullptr) {
        enforcer_->notePeerLeft();
      }
      log("rank ", rank, hostLost ? " is unreachable" : " has ended");
      node_.peerGone(rank, {now, nullptr, hostLost});
    });
  };
  return {
      .message = message,
      .board = board,
      .gone = gone,
      .woken = [this] { onMonitor([&](Time now) { node_.lanes().poll(now); }); },
      .tick = [this] { onMonitor([&](Time now) { tick(now); }); },
      .lost = [this](const std::string& what) { onMonitor([&](Time) { failInternally(what); }); },
      .asked =
          [this](const Network::Visitor& visitor) {
            onMonitor([&](Time now) { statusServer_.admit(visitor, now); });
          }};
}

void Monitor::onMonitor(FunctionRef<void(Time)> step) {
  thisThread().isMonitor = true;
  runInBackground([&](Lock&) {
    step(monotonicNow());
    statusServer_.serve(traces_.job(), settings_.policy.enforced());
  });
}

void Monitor::attempt(FunctionRef<void()> step) {
  try {
    step();
  } catch (const std::exception& error) {
    node_.failInternally(error.what(), monotonicNow());
  }
}

void Monitor::runInBackground(FunctionRef<void(Lock&)> work) {
  Lock lock(*this);
  attempt([&] { work(lock); });
}

ReportPtr Monitor::failInternally(const std::string& what) {
  ReportPtr report = node_.failInternally(what, monotonicNow());
  dispatch();
  return report;
}

/// A part that throws at every tick must not keep the others from aborting or ending the process.
void Monitor::tick(Time now) {
  const Threads::Trouble trouble = Threads::tick();
  if (!trouble.exception.empty()) {
    failInternally("a worker caught an exception: " + trouble.exception);
  }
  if (!trouble.shortage.empty()) {
    Finding finding =
        notice("thread_limit"_finding, "no more threads can be started: " + trouble.shortage);
    finding.key = hashOf(finding.code.name);
    node_.announcer().announce(std::move(finding));
  }
  attempt([&] { traces_.tick(now); });
  if (!traces_.isBeingStopped()) {
    attempt([&] { node_.tick(now); });
  }
  dispatch();
  for (const auto& entry : listeners_) {
    attempt([&] { entry.second->tick(now); });
  }
  dispatch();
  if (enforcer_ != nullptr) {
    enforcer_->tick(now);
  }
}

void Monitor::handleEvents(const LaneListener* active) {
  const auto listener = [&](const Event& event) {
    const auto found = listeners_.find(event.call.lane);
    return found == listeners_.end() ? nullptr : found->second.get();
  };
  bool anyReport = false;
  for (std::size_t i = 0; i < events_.size(); ++i) {  // Handling one can add more.
    const Event event = events_[i];
    log(event);
    if (event.type == Event::Type::Reported || event.type == Event::Type::Found) {
      const Report& report = *event.report;
      anyReport = anyReport || (report.severity != Severity::Notice && !reporter_->knows(report));
      reporter_->note(event.report,
                      event.type == Event::Type::Found && (report.urgent || enforcer_ == nullptr));
    } else if (event.type == Event::Type::Repeated) {
      reporter_->countRepeat(*event.report);
    } else if (event.type == Event::Type::Stalled) {
      reporter_->noteStall();
      attempt([&] { traces_.noteStall(); });
    } else if (LaneListener* target = listener(event)) {
      attempt([&] { target->handle(event); });
    }
  }
  // Only now, so that nothing is launched that a later event of the same step has ended.
  for (const Event& event : events_) {
    if (LaneListener* target = listener(event); target != nullptr && target != active) {
      target->afterEvents();
    }
  }
  events_.clear();
  if (anyReport) {
    attempt([&] { traces_.noteFinding(); });
  }
}

void Monitor::send(Rank to, const Message& message) {
  log("sending ", message, " to rank ", to);
  network_.send(to, message);
}

ReportPtr Monitor::publish(Finding finding) {
  if (finding.severity == Severity::Warning && settings_.suppressions &&
      settings_.suppressions->drops(finding)) {
    return nullptr;
  }
  if (enforcer_ == nullptr) {
    describeAsUnenforced(finding);
  }
  for (const Rank named : ranksToLocate(finding)) {
    if (std::optional<Process> process = network_.processOf(named)) {
      finding.processes.push_back(std::move(*process));
    }
  }
  return reporter_->render(std::move(finding));
}

void Monitor::complete(Status& status) {
  status.now = monotonicNow();
  if (enforcer_ != nullptr) {
    enforcer_->describe(status);
  }
  status.busy = status.busy || futures_.anyElsewhere();
  for (const auto& [id, listener] : listeners_) {
    listener->describe(status);
  }
}

[[gnu::hot]] void Monitor::noteCall(const CallId& id, const Call& call) {
  if (settings_.debug) [[unlikely]] {
    write("made ", info(call.op).name, " as ", id);
  }
  if (settings_.suppressions) [[unlikely]] {
    settings_.suppressions->noteMade(call);
  }
  sampler_.noteCaller(threadId());
  drainDeadline_.reset();
}

Time Monitor::drainDeadline(Time now) {
  return *(drainDeadline_ = drainDeadline_.value_or(now + kDrainLimit));
}

void Monitor::noteRendezvous(std::uint64_t id) {
  if (traces_.job() == 0) {
    const Ranks known = node_.peers().known();
    const auto firstHere =
        std::ranges::find(known, hostOf(rank()), [&](Rank other) { return hostOf(other); });
    traces_.begin(id, *firstHere == rank(), monotonicNow());
    network_.nameJob(id);
    reporter_->nameJob(id);
  }
}

void Monitor::add(Lane& lane, std::shared_ptr<LaneListener> listener) {
  log("opened lane ", std::hex, lane.spec().id, " for group \"", lane.spec().name, "\" ",
      lane.spec().device);
  listeners_[lane.spec().id] = std::move(listener);
  if (lane.spec().onGpu()) {
    traces_.delayAborts();
  }
  for (const Rank member : lane.watched()) {
    network_.watch(member);
  }
}

/// Says what the suppressions have done. Only all ranks together know which have done nothing.
void Monitor::accountForRules(Lock& lock) {
  const std::vector<Suppressed> counts = settings_.suppressed();
  // Calls count alike on most ranks, but a warning only on the one that would have printed it.
  if (std::ranges::any_of(
          counts, [&](auto& own) { return own.count != 0 && (own.ofWarnings || rank() == 0); })) {
    reporter_->announce(
        notice("suppressed"_finding, cat("rank ", rank(), " suppressed ", describe(counts))));
  }
  if (counts.empty() || node_.own().leavesInError()) {
    return;
  }
  Gather& gather = node_.usedRules();
  gather.answer({}, usedRules(counts));
  std::optional<Gather::Result> all;
  lock.pollUntil(kDrainLimit, [&] { return (all = gather.take()) || !gather.holdsLatest(); });
  const std::string unused =
      all ? describeUnused(counts,
                           std::get<std::vector<std::uint64_t>>(gather.merged(all->answers)))
          : "";
  if (!unused.empty()) {
    reporter_->announce(notice("unused_suppression"_finding, "no rank has used " + unused));
  }
}

void Monitor::remove(Lock& lock, Id lane) {
  log("closed lane ", std::hex, lane);
  listeners_.erase(lane);
  if (listeners_.empty() && !std::exchange(over_, true)) {
    accountForRules(lock);
    node_.peers().sendFinalStatus(node_.own().finalStatus());
    lock.pollUntil(kFinalStatusLimit, [&] { return network_.flushed(); });
    traces_.noteEnd();
    lock.unlocked([&] { network_.stop(); });
    statusServer_.close();
    threads_.reset();
  }
  lock.unlocked([&] { reporter_->await(); });
  if (over_) {
    if (enforcer_ != nullptr) {
      enforcer_->end(lock);
    }
    traces_.letSignalsPass();
  }
}

}  // namespace checked_nccl
