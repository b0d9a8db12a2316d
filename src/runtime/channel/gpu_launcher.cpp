#include "runtime/channel/gpu_launcher.hpp"

namespace checked_nccl {
namespace {

/// How long the backend's error at a launch waits for a report of its cause.
constexpr Time kCauseTimeout = std::chrono::seconds(3);

}  // namespace

void GpuLauncher::launch(const StepCall& call, Launch launcher, Hold hold,
                         std::optional<Time> timeout,
                         std::optional<FunctionRef<SummaryPtr()>> summarise) {
  sequencer_.around(launcher, [&](Lock& lock, const auto& launch) {
    const std::optional<CallId> submitted = sequencer_.submit(lock, call, timeout);
    if (!submitted) {
      return;
    }
    const CallId id = *submitted;
    sequencer_.hold(lock, id, hold);
    admit(lock, id);
    std::optional<Sequencer::LaunchLock> launchLock;
    if (!id.p2p) {
      launchLock.emplace(sequencer_, id);
    }
    const std::uint64_t number = nextLaunch();
    enter(id, number);
    const bool ahead = !sequencer_.lane()->isMatched(id);
    // NCCL blocks in a group's first collective until the peers come, which is a wait like any.
    const bool first = !id.p2p && !std::exchange(connected_, true);
    const bool blocks = first && ahead;
    mayConnect_ = first || id.p2p ? std::optional(Connecting{id}) : mayConnect_;
    GpuLaunch launched;
    const auto start = [&] { launched = launch(); };
    const std::exception_ptr error =
        blocks ? sequencer_.waitInBackend(lock, id, false, start) : lock.without(start);
    launchLock.reset();
    mayConnect_ = mayConnect_ && mayConnect_->call == id ? std::nullopt : mayConnect_;
    if (error) {
      refused(lock, id, error, kCauseTimeout);
    } else if (Lane* lane = sequencer_.lane();
               summarise && lane != nullptr && lane->valueChecker().owes(id.number)) {
      checkValues(lock, id, *summarise);
    } else {
      if (summarise && lane != nullptr && !lane->isMatched(id)) {
        lane->valueChecker().waive(id.number);
      }
      track(number, 1, launched);
      // A tick's worth of calls could be many, and waking a worker costs more than these few
      // queries.
      constexpr std::size_t kCallsPerPoll = 128;
      if (launched.progress && ++sincePoll_ >= kCallsPerPoll && !std::exchange(polling_, true)) {
        poll(lock);
      }
    }
    sequencer_.raiseAfterLaunch(lock, error, ahead || summarise);
  });
}

/// Throws if an abort would spoil the call.
[[gnu::hot]] void GpuLauncher::admit(Lock& lock, const CallId& id) {
  Enforcer* enforcer = sequencer_.enforcer();
  if (const ReportPtr report = enforcer != nullptr ? enforcer->spoils(*sequencer_.lane()) : nullptr)
      [[unlikely]] {
    RARE_BRANCH("a call is not launched, since an abort would spoil it");
    const Time limit = report == sequencer_.lane()->doom().report ? kDiagnosisLimit : Time{};
    if (!sequencer_.await(lock, id, limit, false, [&] { return !sequencer_.healthy(); })) {
      sequencer_.monitor().node().failBehind(*sequencer_.lane(), id, report, monotonicNow());
      sequencer_.monitor().dispatch();
    }
    sequencer_.raiseIfOver(lock);
  }
}

/// For a call that is launched outside its turn.
void GpuLauncher::passGate(Lock& lock, const CallId& id) {
  sequencer_.hold(lock, id, usualHold());
  admit(lock, id);
  if (!id.p2p) {
    const Sequencer::LaunchLock launchLock(sequencer_, id);
  }
}

void GpuLauncher::follow(CallPtr call, const GpuLaunch& launched) {
  sequencer_.monitor().run([&](Lock& lock) {
    if (const std::optional<CallId> id = sequencer_.submit(lock, std::move(call), std::nullopt)) {
      const std::uint64_t number = nextLaunch();
      enter(*id, number);
      track(number, 1, launched);
      passGate(lock, *id);
      sequencer_.raiseAfterLaunch(lock, nullptr, true);
    }
  });
}

void GpuLauncher::endBatch(Launch launcher) {
  sequencer_.around(launcher, [&](Lock& lock, const auto& launch) {
    const std::uint64_t number = nextLaunch();
    const std::vector<CallId> batch = queue_.endBatch(number);
    std::ranges::for_each(batch, [&](const CallId& id) { markWaited(id, true); });
    GpuLaunch launched;
    mayConnect_ = batch.empty() ? mayConnect_ : Connecting{batch.front()};
    const std::exception_ptr error = lock.without([&] { launched = launch(); });
    mayConnect_.reset();
    if (error && !batch.empty()) {
      refused(lock, batch.front(), error, kCauseTimeout);
    }
    track(number, batch.size(), launched);
    sequencer_.raiseAfterLaunch(lock, error, true);
  });
}

void GpuLauncher::replay(std::span<const Replayed> calls, Launch launch) {
  GpuLauncher& first = *calls.front().launcher;
  Monitor& monitor = first.sequencer_.monitor();
  const auto inFirstJob = [&](const Replayed& own) {
    return &own.launcher->sequencer_.monitor() == &monitor;
  };
  // Each job checks its share around the one launch.
  if (!std::ranges::all_of(calls, inFirstJob)) {
    std::vector<Replayed> sorted(calls.begin(), calls.end());
    // NOLINTNEXTLINE(modernize-use-ranges): Clang 14 cannot compile libstdc++'s subrange.
    const auto middle = std::stable_partition(sorted.begin(), sorted.end(), inFirstJob);
    const std::span<const Replayed> others(middle, sorted.end());
    return replay(std::span(sorted).first(sorted.size() - others.size()), [&] {
      GpuLaunch launched;
      replay(others, [&] { return launched = launch(); });
      return launched;
    });
  }
  first.sequencer_.around(launch, [&](Lock& lock, const auto& launchAll) {
    for (const auto& [launcher, call] : calls) {
      launcher->sequencer_.raiseIfClosing(lock);
    }
    std::map<GpuLauncher*, std::size_t> counts;
    // All votes go out before any gate, since a peer may make these calls one by one.
    Submitted submitted;
    for (const auto& [launcher, call] : calls) {
      if (const std::optional<CallId> id = launcher->sequencer_.submit(lock, call, std::nullopt)) {
        submitted.emplace_back(launcher.get(), *id);
        ++counts[launcher.get()];
      }
    }
    try {
      std::ranges::for_each(submitted, [&](auto& own) { own.first->passGate(lock, own.second); });
      std::ranges::for_each(submitted, [&](auto& own) { own.first->sequencer_.raiseIfOver(lock); });
    } catch (const std::exception&) {
      withdraw(submitted);
      throw;
    }
    const std::uint64_t number = first.nextLaunch();
    std::ranges::for_each(submitted, [&](auto& own) { own.first->enter(own.second, number); });
    GpuLaunch launched;
    const std::exception_ptr error = lock.without([&] { launched = launchAll(); });
    if (error) {
      std::ranges::for_each(submitted,
                            [&](auto& own) { own.first->refused(lock, own.second, error, {}); });
    }
    for (const auto& [launcher, count] : counts) {
      launcher->track(number, count, launched);
    }
    for (const auto& [launcher, call] : calls) {
      launcher->sequencer_.raiseAfterLaunch(lock, error, true);
    }
  });
}

/// The graph will not run. Peers in its healthy lanes have been promised its calls, so those fail
/// too.
void GpuLauncher::withdraw(const Submitted& submitted) {
  const auto failed = std::ranges::find_if(
      submitted, [](auto& own) { return own.first->sequencer_.failure() != nullptr; });
  for (const auto& [launcher, id] : submitted) {
    Sequencer& sequencer = launcher->sequencer_;
    Lane* lane = sequencer.lane();
    if (lane == nullptr || lane->failed()) {
      continue;
    }
    if (failed != submitted.end()) {
      RARE_BRANCH("a graph that will not run fails its other groups");
      sequencer.monitor().node().failBehind(*lane, id, failed->first->sequencer_.failure(),
                                            monotonicNow());
    } else {
      sequencer.order().remove(id);
      lane->markBroken(id, monotonicNow(), "another group of this CUDA graph was destroyed");
      sequencer.finish(id);
    }
  }
}

void GpuLauncher::enter(const CallId& id, std::uint64_t launch) {
  sequencer_.monitor().log("launching ", id, " on the GPU");
  queue_.add(id, launch);
  if (Enforcer* enforcer = sequencer_.enforcer()) {
    enforcer->noteLaunch(launch);
  }
  markWaited(id, true);
}

void GpuLauncher::markWaited(const CallId& id, bool waited) {
  if (Lane* lane = sequencer_.lane(); lane != nullptr && id.p2p) {
    lane->matcher().markWaited(id.number, waited ? std::optional(monotonicNow()) : std::nullopt);
  }
}

void GpuLauncher::track(std::uint64_t launch, std::size_t calls, const GpuLaunch& launched) {
  const Lane* lane = sequencer_.lane();
  if (launched.progress && launched.stream != 0 && lane != nullptr && !queue_.entries().empty()) {
    const GpuQueue::Entry& last = queue_.entries().back();
    if (const Collectives& made = lane->collectives();
        last.launch == launch && !last.call.p2p && made.keeps(last.call.number) &&
        lane->isTimedByEnd(made.at(last.call.number))) {
      waits_.add(made.at(last.call.number), launched.progress);
    }
  }
  queue_.noteLaunched(launch, calls, launched, [&](const CallId& id) {
    launched.batched ? markWaited(id, false) : left(id);
  });
}

void GpuLauncher::noteReduced(Launch mark) {
  constexpr Seq kMostCallsSince = 4;
  sequencer_.monitor().run([&](Lock& lock) {
    const Lane* lane = sequencer_.lane();
    std::optional<Collectives::Entry> bucket;
    for (Seq back = 1; lane != nullptr && !bucket && back <= kMostCallsSince; ++back) {
      const Collectives& made = lane->collectives();
      if (const Seq seq = made.next() - back;
          made.keeps(seq) && made.at(seq).call->purpose.gradients != 0) {
        bucket = made.at(seq);
      }
    }
    if (!bucket || !bucket->call->onGpu || lane->failed() || !lane->isTimedByEnd(*bucket)) {
      return;
    }
    GpuLaunch marked;
    // The program meets the same error of CUDA in its next call.
    std::ignore = lock.without([&] { marked = mark(); });
    if (marked.progress) {
      waits_.add(*bucket, marked.progress);
    }
  });
}

void GpuLauncher::left(const CallId& id) {
  if (Lane* lane = sequencer_.lane(); id.p2p && lane != nullptr && !lane->isMatched(id)) {
    markWaited(id, false);
    unmatched_.insert(id);
  } else {
    sequencer_.finish(id);
  }
}

/// The inner backend has thrown, and launched nothing. That is often the echo of a peer's death,
/// which has a better report, so this waits `maxWait` for one.
void GpuLauncher::refused(Lock& lock, const CallId& id, const std::exception_ptr& error,
                          Time maxWait) {
  std::string refusal;
  lock.unlocked([&] { refusal = firstLineOf(error); });
  queue_.remove(id);
  if (Lane* lane = sequencer_.lane()) {
    lane->markBroken(id, monotonicNow(), refusal);
    if (sequencer_.await(lock, id, maxWait, false,
                         [&] { return !sequencer_.healthy() || lane->isOver(id); })) {
      sequencer_.finish(id);
    }
  }
}

void GpuLauncher::checkValues(Lock& lock, const CallId& id, FunctionRef<SummaryPtr()> summarise) {
  SummaryPtr summary;
  const std::exception_ptr error = lock.without([&] { summary = summarise(); });
  queue_.remove(id);
  if (sequencer_.healthy()) {
    checkingValues_.insert(id);
    sequencer_.monitor().node().checkValues(*sequencer_.lane(), id, std::move(summary),
                                            monotonicNow());
    sequencer_.await(lock, id, kForever, false,
                     [&] { return !sequencer_.healthy() || !checkingValues_.contains(id); });
  }
  sequencer_.finish(id);
  if (error && !sequencer_.failure()) {
    std::rethrow_exception(error);
  }
}

void GpuLauncher::handle(const Event& event) {
  const CallId& id = event.call;
  if (event.type == Event::Type::Matched && id.p2p && unmatched_.erase(id) != 0) {
    RARE_BRANCH("a send has left the GPU before its recv is made");
    sequencer_.finish(id);
  } else if (event.type == Event::Type::ValuesPassed || event.type == Event::Type::Ended) {
    checkingValues_.erase(id);
    unmatched_.erase(id);
    // A send or recv that a closing lane has given up is still on the GPU.
    if (event.type == Event::Type::Ended && !event.report && !sequencer_.lane()->closing()) {
      queue_.remove(id);
    }
  }
}

/// The GPU's driver can hang, so the monitor leaves the asking to a worker.
void GpuLauncher::tick(Time now) {
  if (mayConnect_ && sequencer_.healthy() && sequencer_.lane()->isMatched(mayConnect_->call) &&
      ++mayConnect_->ticks > 1) {
    sequencer_.lane()->noteConnecting(now + kTick);
  }
  if (!(queue_.entries().empty() && waits_.empty()) && !std::exchange(polling_, true)) {
    sequencer_.runOnWorker(Task::Gpu, [this](Lock& lock) { poll(lock); });
  }
}

/// The caller has set `polling_`.
void GpuLauncher::poll(Lock& lock) {
  sincePoll_ = 0;
  BrokenTest test = isBroken_;
  const char* lastWords = nullptr;
  const auto broken = [&](const CallId& id) {
    if (Lane* lane = sequencer_.lane(); lane != nullptr && !lane->isOver(id)) {
      lastWords != nullptr ? lane->noteLinkLost(std::string(firstLine(lastWords))) : void();
      lane->markBroken(id, monotonicNow(), {});
    }
  };
  queue_.poll(
      lock, [&] { return (lastWords = test ? (*test)() : nullptr) != nullptr; },
      [&](const CallId& id) { left(id); }, broken);
  if (test != isBroken_) {  // It holds the backend, so the last one is dropped without the lock.
    lock.unlocked([&] { test.reset(); });
  }
  test.reset();
  waits_.poll(lock, [&](const StepCall& call, Time submitted) {
    if (Lane* lane = sequencer_.lane()) {
      lane->waits().note(call, submitted, monotonicNow());
    }
  });
  polling_ = false;
  sequencer_.notify();
}

}  // namespace checked_nccl
