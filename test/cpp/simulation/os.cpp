// Stands in for src/os.

#include "os/os.hpp"

#include "os/exit_handler.hpp"
#include "os/fork_guard.hpp"
#include "os/signals.hpp"
#include "os/threads.hpp"
#include "simulation/world.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

test::Scheduler& scheduler() { return test::Scheduler::current(); }

}  // namespace

Time monotonicNow() { return scheduler().now(); }
Time sinceEpoch() { return scheduler().now(); }
std::int64_t threadId() { return scheduler().threadId(); }
void sleepFor(Time duration) { scheduler().sleep(duration); }
void yieldCore() { scheduler().sleep(100us); }
void relaxCore() {}
std::uintptr_t sleepAddress(std::int64_t /*thread*/) { return 0; }
void printLine(const std::string& text) { test::World::current().print(text); }
unsigned forkGeneration() { return 0; }

ThisThread& thisThread() { return scheduler().thisThread(); }

// A thread is never switched away from while it holds a lock, so none has to wait for one.
void Mutex::lock() {
  INVARIANT(thisThread().heldMutex == nullptr);
  thisThread().heldMutex = this;
}

void Mutex::unlock() {
  thisThread().heldMutex = nullptr;
  scheduler().maybePreempt();
}

void Mutex::wait(std::condition_variable& changed, Time limit) {
  INVARIANT(held());
  scheduler().sleep(limit, &changed);
}

void Mutex::notify(std::condition_variable& changed) {
  scheduler().notify(scheduler().rank(), &changed);
}

std::shared_ptr<void> Threads::reserve() { return nullptr; }
void Threads::awaitIdle(Time /*limit*/) {}

void Threads::run(Task kind, std::function<void()> task) {
  test::World& world = test::World::current();
  auto& pool = world.at(scheduler().rank()).pools.at(static_cast<std::size_t>(kind));
  pool.tasks.push_back(std::move(task));
  if (world.scenario.refusesThreads &&
      pool.threads == kShares.at(static_cast<std::size_t>(kind)).reserved) {
    return;
  }
  ++pool.threads;
  scheduler().spawn(scheduler().rank(), monotonicNow() + scheduler().wakeUpDelay(), [&pool] {
    while (!pool.tasks.empty()) {
      const std::function<void()> next = std::move(pool.tasks.front());
      pool.tasks.pop_front();
      next();
    }
    --pool.threads;
  });
}

Threads::Trouble Threads::tick() { return {}; }

void process_exit::now() { test::World::current().end(scheduler().rank()); }
void process_exit::fail() {}
std::shared_ptr<void> process_exit::skipTeardown() { return nullptr; }

void termination::hold() {}
bool termination::requested() { return false; }
void termination::release() {}
InterruptWatch::InterruptWatch() : taken_(0) {}
InterruptWatch::~InterruptWatch() {}  // NOLINT(modernize-use-equals-default)
bool InterruptWatch::take() { return taken_ != 0; }
SignalDelay::SignalDelay(int signal) : signal_(signal), taken_(0) {}
SignalDelay::~SignalDelay() { end(); }
bool SignalDelay::take() { return taken_ != 0; }
void SignalDelay::end() { running_ = false; }

}  // namespace checked_nccl
