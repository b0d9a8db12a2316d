#include "runtime/channel/indirect_waits.hpp"

#include <unistd.h>

namespace checked_nccl {
namespace {

bool holds(std::span<const std::byte> memory, std::uintptr_t address) {
  return address - reinterpret_cast<std::uintptr_t>(memory.data()) < memory.size();
}

bool hasFutureAround(const CpuCall& cpuCall, std::uintptr_t address) {
  return holds(cpuCall.future(), address) || holds(cpuCall.resultFuture(), address);
}

/// Of many calls, the oldest collective and the oldest message to and from each peer stand for all.
class Representatives {
 public:
  explicit Representatives(const Lane& lane) : lane_(lane) {}

  bool admit(const CallId& id) {
    const CallPtr call = id.p2p ? lane_.call(id) : nullptr;
    return seen_.emplace(call ? call->op : Op::Barrier, call ? call->peer : kAnyRank).second;
  }

 private:
  const Lane& lane_;
  std::set<std::pair<Op, Rank>> seen_;
};

}  // namespace

void IndirectWaits::notePoll(CpuCall& cpuCall) {
  CpuCall::Polls& polls = cpuCall.polls();
  polls.previous = polls.last.exchange(monotonicNow());
  if (polls.thread.exchange(threadId()) == 0) {
    interpreter().unlocked(
        [&] { sequencer_.monitor().run([&](Lock&) { polled_.insert(cpuCall.callId()); }); });
  }
}

bool IndirectWaits::hasFutureAt(std::uintptr_t address) const {
  return std::ranges::any_of(completions_.open(), [&](const auto& entry) {
    return hasFutureAround(*entry.second.cpuCall, address);
  });
}

std::vector<IndirectWaits::Found> IndirectWaits::withFutures(std::int64_t thread) const {
  std::vector<Found> found;
  Representatives representatives(*sequencer_.lane());
  for (const auto& [id, open] : completions_.open()) {
    const CpuCall& cpuCall = *open.cpuCall;
    if ((!cpuCall.future().empty() || !cpuCall.resultFuture().empty()) &&
        representatives.admit(id)) {
      found.push_back({thread, id, Wait::Manner::Derived});
    }
  }
  return found;
}

void IndirectWaits::findSleeper(std::int64_t thread, std::vector<Found>& found) const {
  const std::uintptr_t address = sleepAddress(thread);
  if (address == 0) {
    return;
  }
  for (const auto& [id, open] : completions_.open()) {
    if (hasFutureAround(*open.cpuCall, address)) {
      found.push_back({thread, id, Wait::Manner::Direct});
      return;
    }
  }
  const std::vector<Found> sources = withFutures(thread);
  // Nothing says which futures one was made from by `then` or `wait_all`, so it may be any.
  if (!sources.empty() &&
      completions_.open().at(sources.front().call).cpuCall->liesInSomeFuture(address) &&
      std::ranges::none_of(sequencer_.monitor().listeners(),
                           [&](const auto& entry) { return entry.second->hasFutureAt(address); })) {
    found.insert(found.end(), sources.begin(), sources.end());
  }
}

std::vector<IndirectWaits::Found> IndirectWaits::sleepers() const {
  std::vector<Found> found;
  if (sequencer_.lane() != nullptr && !completions_.open().empty()) {
    std::set<std::int64_t> threads = completions_.callers();
    threads.insert(::getpid());
    for (const std::int64_t thread : threads) {
      findSleeper(thread, found);
    }
  }
  return found;
}

/// A program waits by polling if it keeps up its pace, and makes no call in between.
std::vector<IndirectWaits::Found> IndirectWaits::pollers(Time now) const {
  constexpr Time kSlack = std::chrono::milliseconds(500);
  std::vector<Found> found;
  if (sequencer_.lane() == nullptr || calls_ != sequencer_.monitor().node().own().calls()) {
    return found;
  }
  Representatives representatives(*sequencer_.lane());
  for (const CallId& id : polled_) {
    const auto open = completions_.open().find(id);
    if (open == completions_.open().end()) {
      continue;
    }
    const CpuCall::Polls& polls = open->second.cpuCall->polls();
    const Time previous = polls.previous;
    const Time last = polls.last;
    if (previous > lastCall_ && now < last + 2 * (last - previous) + kSlack &&
        representatives.admit(id)) {
      found.push_back({polls.thread, id, Wait::Manner::Polled});
    }
  }
  return found;
}

void IndirectWaits::describe(Status& status) {
  if (sequencer_.lane() == nullptr) {
    return;
  }
  OwnStatus& own = sequencer_.monitor().node().own();
  const auto list = [&](const std::vector<Found>& some, std::vector<Wait>& waits) {
    for (const Found& found : some) {
      if (std::optional<Wait> wait = own.describeWait(found.thread, found.call)) {
        wait->manner = found.manner;
        waits.push_back(std::move(*wait));
      }
    }
  };
  list(sleepers(), status.waits);
  list(pollers(monotonicNow()), status.waits);
  list(withFutures(0), status.futures);
  const std::int64_t launched = std::ranges::count_if(completions_.open(), [](const auto& entry) {
    return !entry.first.p2p && entry.second.cpuCall->stage() == CpuCall::Stage::Launched;
  });
  // Each launched collective keeps one of Gloo's threads at work. That can do nothing until the
  // call ends, so only the threads of other groups count.
  constexpr std::int64_t kGlooThreads = 2;
  if (status.sample) {
    std::int64_t left = std::min(launched, kGlooThreads);
    std::erase_if(status.sample->threads,
                  [&](const ThreadState& thread) { return thread.gloo && left-- > 0; });
  }
}

void IndirectWaits::tick(Time now) {
  const std::map<CallId, Completions::Open>& open = completions_.open();
  if (const std::uint64_t calls = sequencer_.monitor().node().own().calls();
      std::exchange(calls_, calls) != calls) {
    lastCall_ = now;
  }
  std::erase_if(polled_, [&](const CallId& id) { return !open.contains(id); });
  const auto oldest = open.empty() ? std::nullopt : std::optional(open.begin()->first);
  const bool stalled = std::exchange(oldestAtLastTick_, oldest) == oldest && oldest;
  std::vector<Found> found = stalled ? sleepers() : std::vector<Found>{};
  watchForInterrupt(found, now);
  std::ranges::copy(pollers(now), std::back_inserter(found));
  markMessages(found, now);
}

void IndirectWaits::markMessages(const std::vector<Found>& found, Time now) {
  if (sequencer_.lane() == nullptr) {
    return;
  }
  P2pMatcher& matcher = sequencer_.lane()->matcher();
  std::set<Seq> before = std::exchange(marked_, {});
  for (const auto& [thread, id, manner] : found) {
    const P2pMatcher::P2p* p2p = id.p2p ? matcher.find(id.number) : nullptr;
    if (p2p != nullptr && marked_.insert(id.number).second) {
      const bool polled = manner == Wait::Manner::Polled;
      const bool goesOn = p2p->indirect && p2p->indirect->polled == polled;
      matcher.markIndirect(id.number, {{goesOn ? p2p->indirect->since : now, polled}});
      before.erase(id.number);
    }
  }
  for (const Seq number : before) {
    matcher.markIndirect(number, std::nullopt);
  }
}

void IndirectWaits::watchForInterrupt(const std::vector<Found>& found, Time now) {
  const auto main = std::ranges::find(found, ::getpid(), &Found::thread);
  if (main == found.end() || sequencer_.enforcer() == nullptr) {
    // Any signal wakes it for a moment, Ctrl-C too, so the watch lasts until it has gone on.
    constexpr Time kLongestStep = std::chrono::seconds(2);
    if (lastCall_ > mainSeenAsleep_ || now > mainSeenAsleep_ + kLongestStep ||
        !completions_.open().contains(mainSleepsOn_)) {
      interrupts_.reset();
    }
    return;
  }
  if (std::exchange(mainSleepsOn_, main->call) != main->call) {
    interrupts_.reset();
  }
  mainSeenAsleep_ = now;
  interrupts_ = interrupts_ ? std::move(interrupts_) : Enforcer::watchInterrupts();
  if (!interrupts_->take()) {
    return;
  }
  const bool derived = main->manner == Wait::Manner::Derived;
  std::vector<CpuCallPtr> cpuCalls;
  for (const auto& [id, open] : completions_.open()) {
    if (derived || id == main->call) {
      cpuCalls.push_back(open.cpuCall);
    }
  }
  Threads::run(Task::Python, [cpuCalls = std::move(cpuCalls)] {
    if (interpreter().interruptRaises()) {
      std::ranges::for_each(cpuCalls, &CpuCall::interrupt);
    }
  });
}

}  // namespace checked_nccl
