#include "runtime/channel/observation.hpp"

#include <unistd.h>

#include "runtime/channel/indirect_waits.hpp"

namespace checked_nccl {
namespace {

/// The plain backend may end such a call without some members, so it proves no deadlock.
bool mayEndEarly(const Call& call) {
  return !isTransfer(call.op) && call.op != Op::Barrier && call.op != Op::NewGroup &&
         (!info(call.op).waitsForAll || call.bytes == 0);
}

}  // namespace

void Observation::ifFollowed(FunctionRef<void(Lane&)> step) {
  if (!sequencer_.monitor().inherited()) {
    sequencer_.monitor().runInBackground([&](Lock&) {
      if (Lane* lane = sequencer_.lane(); lane != nullptr && !lane->failed()) {
        step(*lane);
      }
    });
  }
}

std::optional<CallId> Observation::begin(const StepCall& call, std::optional<Time> timeout) {
  std::optional<CallId> begun;
  ifFollowed([&](Lane& lane) {
    if (lane.closing()) {
      return;
    }
    Monitor& monitor = sequencer_.monitor();
    const CallId id = lane.nextId(*call);
    const Time now = monotonicNow();
    monitor.noteCall(id, *call);
    monitor.node().post(lane, call, now,
                        timeout ? std::min(*timeout, lane.spec().longestTimeout) : timeout);
    begun = id;
    if (call->valueCheck || call->isInvalid()) {
      lane.hurry(now);
    } else if (lane.agreement().wantsPoll()) {
      lane.poll(now, false);
    }
  });
  return begun;
}

void Observation::end(const CallId& id, SummaryPtr summary) {
  ifFollowed([&](Lane& lane) {
    futures_.erase(id);
    if (lane.isOver(id) || (!id.transfer && checkingValues_.contains(id.number))) {
      return;
    }
    if (!id.transfer && !summary) {
      return sequencer_.finish(id);
    }
    unmatched_.try_emplace(id, std::move(summary));
    if (lane.isMatched(id)) {
      conclude(id);
    }
  });
}

void Observation::conclude(const CallId& id) {
  auto entry = unmatched_.extract(id);
  if (entry && entry.mapped()) {
    checkingValues_.insert(id.number);
    sequencer_.monitor().node().checkValues(*sequencer_.lane(), id, std::move(entry.mapped()),
                                            monotonicNow());
  } else if (entry) {
    sequencer_.finish(id);
  }
}

void Observation::fail(const CallId& id, const std::string& refusal) {
  ifFollowed([&](Lane& lane) {
    futures_.erase(id);
    if (!lane.isOver(id)) {
      lane.markBroken(id, monotonicNow(), refusal);
    }
  });
}

void Observation::drop(const CallId& id) {
  bool mayHaveRun = false;
  ifFollowed([&](Lane& lane) {
    const Mailbox::Transfer* transfer = id.transfer ? lane.mailbox().find(id.number) : nullptr;
    if (transfer != nullptr && (transfer->brokenSince || unmatched_.contains(id))) {
      return;
    }
    mayHaveRun = transfer == nullptr || transfer->call->op == Op::Send;
    if (!mayHaveRun) {  // It must not take the message of a later recv.
      sequencer_.finish(id);
    }
  });
  if (mayHaveRun) {
    end(id);
  }
}

std::shared_ptr<void> Observation::waitIn(const CallId& id, std::optional<Time> limit) {
  std::uint64_t handle = 0;
  Monitor& monitor = sequencer_.monitor();
  ifFollowed([&](Lane& lane) {
    if (lane.isOver(id)) {
      return;
    }
    if (id.transfer && limit > lane.spec().timeout) {
      lane.mailbox().setTimeout(id.number, std::min(*limit, lane.spec().longestTimeout));
    }
    const bool bounded =
        limit || (!id.transfer && mayEndEarly(*lane.collectives().at(id.number).call));
    handle = monitor.node().own().beginWait(threadId(), id, bounded, monotonicNow());
  });
  if (handle == 0) {
    return nullptr;
  }
  return {this, [&monitor, handle, owner = sequencer_.keepAlive()](void*) {
            monitor.runInBackground([&](Lock&) { monitor.node().own().endWait(handle); });
          }};
}

void Observation::noteFuture(const CallId& id, std::span<const std::byte> memory) {
  ifFollowed([&](Lane& lane) {
    if (!lane.isOver(id)) {
      futures_[id] = {threadId(), memory};
    }
  });
}

void Observation::around(const std::optional<CallId>& id, FunctionRef<void()> work) {
  if (!id) {
    return work();
  }
  try {
    const std::shared_ptr<void> waiting = waitIn(*id);
    work();
  } catch (const std::exception&) {
    fail(*id, firstLineOf(std::current_exception()));
    throw;
  }
}

void Observation::launchOnGpu(std::span<const OnGpu> calls, Launch launch,
                              std::optional<Time> timeout) {
  std::vector<std::optional<CallId>> ids;
  for (const auto& [observation, call] : calls) {
    ids.push_back(observation->begin(call, timeout));
  }
  GpuLaunch launched;
  calls.front().first->around(ids.front(), [&] { launched = launch(); });
  std::uint64_t number = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    GpuLauncher& gpu = calls[i].first->gpu_;
    calls[i].first->ifFollowed([&](Lane& lane) {
      if (const std::optional<CallId>& id = ids[i]; id && !lane.isOver(*id)) {
        number = number != 0 ? number : gpu.nextLaunch();
        gpu.enter(*id, number);
        gpu.track(number, 1, launched);
      }
    });
  }
}

void Observation::endBatch(Launch launch) {
  std::uint64_t number = 0;
  std::vector<CallId> batch;
  ifFollowed([&](Lane&) {
    batch = queue_.endBatch(number = gpu_.nextLaunch());
    std::ranges::for_each(batch, [&](const CallId& id) { gpu_.markWaited(id, true); });
  });
  GpuLaunch launched;
  try {
    launched = launch();
  } catch (const std::exception&) {
    const std::string refusal = firstLineOf(std::current_exception());
    std::ranges::for_each(batch, [&](const CallId& id) { fail(id, refusal); });
    throw;
  }
  ifFollowed([&](Lane&) { gpu_.track(number, batch.size(), launched); });
}

void Observation::request(CallPtr call, Sample sample) {
  if (const std::optional<CallId> id = begin(std::move(call))) {
    sample.mark.moment = {id->number};
    ifFollowed([&](Lane& lane) {
      requests_.insert(id->number);
      sequencer_.monitor().node().submitSample(
          lane, kRequests, std::make_shared<const Sample>(std::move(sample)), monotonicNow());
    });
  }
}

void Observation::giveUp(const std::string& why) {
  ifFollowed([&](Lane&) { sequencer_.monitor().failInternally(why); });
}

void Observation::handle(const Event& event) {
  const CallId& id = event.call;
  if (event.type == Event::Type::Matched) {
    conclude(id);
  } else if (event.type == Event::Type::ValuesCleared && checkingValues_.erase(id.number) != 0) {
    sequencer_.finish(id);
  } else if (event.type == Event::Type::Ended) {
    unmatched_.erase(id);
    futures_.erase(id);
  } else if (event.type == Event::Type::Progress) {
    std::erase_if(requests_, [&](Seq seq) {
      const bool answered = sequencer_.lane()->replicas().takeAnswer({seq}).has_value();
      if (answered) {
        sequencer_.finish({id.lane, seq});
      }
      return answered;
    });
  }
}

void Observation::describe(Status& status) {
  Lane* lane = sequencer_.lane();
  if (lane == nullptr || lane->failed()) {
    return;
  }
  OwnStatus& own = sequencer_.monitor().node().own();
  if (const Collectives& calls = lane->collectives(); lane->spec().device == "cpu") {
    dropOwnGlooThreads(status, static_cast<std::int64_t>(calls.next() - calls.finished()));
  }
  if (auto oldest =
          futures_.empty() ? std::nullopt : own.describeWait(0, futures_.begin()->first)) {
    oldest->bounded = mayEndEarly(*oldest->call);
    status.futures.push_back(std::move(*oldest));
  }
  std::map<std::int64_t, std::uintptr_t> sleeps;
  for (const auto& [id, future] : futures_) {
    for (const std::int64_t thread : {future.thread, std::int64_t{::getpid()}}) {
      const auto [sleep, fresh] = sleeps.try_emplace(thread);
      sleep->second = fresh ? sleepAddress(thread) : sleep->second;
      std::optional<Wait> wait =
          sleep->second - reinterpret_cast<std::uintptr_t>(future.memory.data()) <
                  future.memory.size()
              ? own.describeWait(thread, id)
              : std::nullopt;
      if (wait) {
        sleep->second = 0;
        wait->bounded = mayEndEarly(*wait->call);
        status.waits.push_back(std::move(*wait));
      }
    }
  }
}

void Observation::drain(Lock& lock, bool inError) {
  Monitor& monitor = sequencer_.monitor();
  const Time deadline = monitor.drainDeadline(monotonicNow());
  while (const Lane* lane = sequencer_.lane()) {
    const bool open = !lane->failed() && (lane->firstUnfinished(inError) || !unmatched_.empty() ||
                                          !lane->pendingCalls().empty());
    if (monotonicNow() >= deadline ||
        !(open || lane->owesWarnings() || monitor.node().warnings().pending())) {
      break;
    }
    sequencer_.sleep(lock, std::chrono::milliseconds(2));
    sequencer_.poll(lock, true);
  }
  // The inner backend finishes what it has begun, so the peers must not take that for lost.
  if (const Lane* lane = sequencer_.lane(); lane != nullptr && !inError && !lane->failed()) {
    const Collectives& calls = lane->collectives();
    for (Seq seq = calls.finished(); seq < calls.next(); ++seq) {
      sequencer_.finish({lane->spec().id, seq});
    }
  }
}

}  // namespace checked_nccl
