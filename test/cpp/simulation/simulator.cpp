#include "simulation/simulator.hpp"

#include <deque>

#include "core/base/ranks.hpp"
#include "runtime/monitor/reporter.hpp"
#include "simulation/program.hpp"

namespace checked_nccl::test {
namespace {

/// Every program has one thread.
class OneThread final : public Interpreter {
 public:
  std::optional<ThreadSample> sampleThreads() override {
    World& world = World::current();
    return ThreadSample{{{.id = world.at(world.scheduler.rank()).programThread, .main = true}}};
  }

  void findGpuWaits(ThreadSample& sample) override {
    World& world = World::current();
    const Rank rank = world.scheduler.rank();
    if (const std::optional<Time> since = world.at(rank).waitsForGpuSince;
        since && contains(world.scenario.armable, rank)) {
      ThreadState& thread = sample.threads.front();
      thread.blockedOn = BlockedOn::Gpu;
      thread.stream = 1;
      thread.blockedFor = monotonicNow() - *since;
    }
  }

  std::vector<ProgramThread> armableThreads(const std::set<std::int64_t>& /*callers*/) override {
    World& world = World::current();
    const Rank rank = world.scheduler.rank();
    const ProgramThread own{world.at(rank).programThread, true,
                            world.at(rank).waitsForGpuSince.has_value()};
    return contains(world.scenario.armable, rank) ? std::vector{own} : std::vector<ProgramThread>{};
  }

  void update(const std::shared_ptr<Tripwire>& wire) override {
    World& world = World::current();
    world.at(world.scheduler.rank()).tripwire = wire->wanted ? wire : nullptr;
  }
};

void noteObserved(const Report& report) {
  World& world = World::current();
  if (world.scenario.policy == LaunchPolicy::Observe && report.isError() && !world.over) {
    world.outcome.errors.push_back(std::make_shared<const Report>(report));
  }
}

/// Lets every thread run to its end, also those of ranks that have died or frozen.
void unwind(Cluster& cluster) {
  World& world = cluster.world;
  world.over = true;
  world.scheduler.resumeAll();
  cluster.gpu.releaseAll();
  for (Rank rank = 0; std::cmp_less(rank, world.scenario.hosts.size()); ++rank) {
    world.scheduler.notify(rank, &cluster);
    World::Endpoint& endpoint = world.at(rank);
    endpoint.handlers = endpoint.network;
    if (!world.scenario.untilRaised) {
      world.handle(rank, {}, [](const auto& handlers) { handlers.lost("the run is over"); });
    }
  }
  while (world.scheduler.threads() != 0 && world.scheduler.step()) {
  }
  cluster.cpu.clear();
}

}  // namespace

Outcome simulate(const Scenario& scenario, std::uint64_t seed, const Tap& tap) {
  [[gnu::used]] static const auto* const replaced = &interpreter();  // Or it would seem to leak.
  static OneThread oneThread;
  setInterpreter(oneThread);
  [[maybe_unused]] static const bool kListening = (addFindingListener(noteObserved), true);
  World world(scenario, seed, tap);
  Scheduler& scheduler = world.scheduler;
  Cluster cluster{world};
  world.onEnd = [&] { cluster.cpu.echo(); };
  std::deque<std::function<void()>> programs;
  for (Rank rank = 0; std::cmp_less(rank, scenario.hosts.size()); ++rank) {
    const auto& program = programs.emplace_back(startProgram(cluster, rank));
    world.at(rank).programThread =
        scheduler.spawn(rank, scheduler.now() + scheduler.delay(), std::cref(program));
  }
  for (const auto& [rank, after] : scenario.questions) {
    const Time when = scheduler.now() + after;
    world.handle(rank, when, [&world, when](const Network::Handlers& handlers) {
      handlers.asked([&world, when](std::string_view answer) {
        world.outcome.answers.emplace_back(monotonicNow() - when, answer);
      });
    });
  }
  Time quietSince = scheduler.now();
  const auto done = [&] {
    // Nothing ends a faulty program that is only observed.
    quietSince = world.outcome.errors.empty() ? scheduler.now() : quietSince;
    return (scenario.untilRaised && cluster.resting == programs.size()) ||
           scheduler.now() > quietSince + std::chrono::seconds(2);
  };
  const Time limit = scheduler.now() + 20 * scenario.timeout;
  while (!done() && scheduler.now() < limit && scheduler.step()) {
  }
  for (Rank rank = 0; std::cmp_less(rank, programs.size()) && !done(); ++rank) {
    if (!scheduler.stopped(rank)) {
      world.violate(cat("rank ", rank, " does not end"));
    }
  }
  Outcome outcome = world.outcome;
  unwind(cluster);
  return outcome;
}

}  // namespace checked_nccl::test
