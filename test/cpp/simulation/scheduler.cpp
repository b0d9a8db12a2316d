#include "simulation/scheduler.hpp"

#include <cxxabi.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#if defined(__SANITIZE_ADDRESS__)
#define UNDER_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define UNDER_ASAN
#endif
#endif

#if defined(UNDER_ASAN)
#include <sanitizer/common_interface_defs.h>

#include <array>
#include <utility>
#endif

namespace checked_nccl::test {

using namespace std::chrono_literals;

struct Scheduler::Fiber {
  static constexpr std::size_t kStackBytes = std::size_t{1} << 20U;

  ucontext_t context{};
  const void* stack = nullptr;
  std::size_t stackBytes = 0;
  void* sanitizerState = nullptr;
  std::array<void*, 2> exceptions{};  ///< The C++ runtime's record of those that are in flight.
  Action body;
  std::int64_t id = 0;
  std::uint64_t wakeOrder = 0;
  ThisThread state;
};

Scheduler::Scheduler(std::size_t ranks, std::uint64_t seed, Time longestDelay, Time hop)
    : generator_(seed), longestDelay_(longestDelay), hop_(hop), ranks_(ranks), running_(&home()) {
  instance = this;
}

Scheduler::Fiber& Scheduler::home() {
  static Fiber fiber;
  return fiber;
}

/// Fibers are slow to make, so they serve one thread after another, in one run after another.
std::vector<Scheduler::Fiber*>& Scheduler::idleFibers() {
  static auto* const fibers = new std::vector<Fiber*>;
  return *fibers;
}

void Scheduler::p2p(Fiber& from, Fiber& to) {
  void* const exceptions = abi::__cxa_get_globals();
  std::memcpy(&from.exceptions, exceptions, sizeof from.exceptions);
  std::memcpy(exceptions, &to.exceptions, sizeof to.exceptions);
  instance->running_ = &to;
#if defined(UNDER_ASAN)
  __sanitizer_start_switch_fiber(&from.sanitizerState, to.stack, to.stackBytes);
  ::swapcontext(&from.context, &to.context);
  __sanitizer_finish_switch_fiber(from.sanitizerState, nullptr, nullptr);
#else
  ::swapcontext(&from.context, &to.context);
#endif
}

void Scheduler::enter() {
#if defined(UNDER_ASAN)
  __sanitizer_finish_switch_fiber(nullptr, &home().stack, &home().stackBytes);
#endif
  for (Fiber& fiber = *instance->running_;; p2p(fiber, home())) {
    std::exchange(fiber.body, nullptr)();
    --instance->threads_;
    idleFibers().push_back(&fiber);
  }
}

Time Scheduler::delay() {
  return hop_ != Time{} ? hop_ : upTo(random() % 8 == 0 ? longestDelay_ : 100us);
}

void Scheduler::queue(Due due) {
  heap_.push_back(std::move(due));
  std::push_heap(heap_.begin(), heap_.end());
}

void Scheduler::submit(Rank rank, Time when, Action action) {
  queue({when, ++order_, rank, nullptr, std::move(action)});
}

void Scheduler::wake(Fiber& fiber, Rank rank, Time when) {
  fiber.wakeOrder = ++order_;
  queue({when, order_, rank, &fiber});
}

std::int64_t Scheduler::spawn(Rank rank, Time when, Action body) {
  if (idleFibers().empty()) {
    auto* made = idleFibers().emplace_back(new Fiber);
    void* stack = ::mmap(nullptr, Fiber::kStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    INVARIANT(stack != MAP_FAILED);
    made->stack = stack;
    made->stackBytes = Fiber::kStackBytes;
    ::getcontext(&made->context);
    made->context.uc_stack = {.ss_sp = stack, .ss_size = Fiber::kStackBytes};
    ::makecontext(&made->context, enter, 0);
    made->context.uc_stack = {};  // ASan would wipe its record of that stack at every switch.
  }
  Fiber& fiber = *idleFibers().back();
  idleFibers().pop_back();
  ++threads_;
  fiber.body = std::move(body);
  wake(fiber, rank, when);
  return fiber.id = static_cast<std::int64_t>(order_);
}

bool Scheduler::step() {
  if (heap_.empty()) {
    return false;
  }
  std::pop_heap(heap_.begin(), heap_.end());
  Due due = std::move(heap_.back());
  heap_.pop_back();
  if (due.fiber != nullptr && due.fiber->wakeOrder != due.order) {
    return true;
  }
  if (due.rank != kNoRank && stopped(due.rank)) {
    parked_.push_back(std::move(due));
    return true;
  }
  now_ = std::max(now_, due.when);
  rank_ = due.rank;
  if (due.fiber != nullptr) {
    p2p(home(), *due.fiber);
  } else {
    due.action();
  }
  return true;
}

void Scheduler::resumeAll() {
  for (Process& process : ranks_) {
    process.stopped = false;
  }
  for (Due& due : std::exchange(parked_, {})) {
    queue(std::move(due));
  }
}

void Scheduler::pause(Rank rank, Time duration) {
  stop(rank);
  submit(kNoRank, now_ + duration, [this, rank] {
    ranks_[static_cast<std::size_t>(rank)].stopped = false;
    for (Due& due : std::exchange(parked_, {})) {  // Those of other ranks are parked again.
      queue(std::move(due));
    }
  });
}

std::int64_t Scheduler::threadId() const { return running_->id; }
ThisThread& Scheduler::thisThread() { return running_->state; }

void Scheduler::sleep(Time limit, const void* condition) {
  Fiber& fiber = *running_;
  INVARIANT(&fiber != &home());  // The monitor must never block.
  auto& sleepers = ranks_[static_cast<std::size_t>(rank_)].sleepers;
  sleepers.emplace_back(condition, &fiber);
  wake(fiber, rank_, now_ + std::max(limit, Time{}));
  p2p(fiber, home());
  std::erase(sleepers, std::pair(condition, &fiber));
}

void Scheduler::maybePreempt() {
  if (hop_ == Time{} && running_ != &home() && random() % 16 == 0) {
    sleep(delay());
  }
}

void Scheduler::notify(Rank rank, const void* condition) {
  std::erase_if(ranks_[static_cast<std::size_t>(rank)].sleepers, [&](const auto& sleeper) {
    if (sleeper.first == condition) {
      wake(*sleeper.second, rank, now_ + wakeUpDelay());
    }
    return sleeper.first == condition;
  });
}

}  // namespace checked_nccl::test
