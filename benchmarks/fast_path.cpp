// The time and allocations of one all_reduce over a backend that does nothing, with no Python.

#include <benchmark/benchmark.h>

#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "torch/do_nothing.hpp"

namespace checked_nccl::test {
namespace {

/// The argument is the number of ranks, each of which is a thread.
void allReduce(benchmark::State& state, LaunchPolicy policy, bool asNccl) {
  const auto size = static_cast<int>(state.range(0));
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto member = [&](int rank, const auto& loop) {
    const BackendPtr group = checkedDoNothing(store, rank, size, policy, asNccl);
    Tensors tensors = {at::ones({4})};
    const c10d::AllreduceOptions options{.asyncOp = false};
    const auto call = [&] {
      if (const WorkPtr work = group->allreduce(tensors, options)) {
        work->wait();
      }
    };
    for (int i = 0; i < 1000; ++i) {
      call();
    }
    loop(call);
  };
  std::vector<std::jthread> peers;
  for (int rank = 1; rank < size; ++rank) {
    peers.emplace_back([&, rank] {
      member(rank, [&](const auto& call) {
        for (benchmark::IterationCount i = 0; i < state.max_iterations; ++i) {
          call();
        }
      });
    });
  }
  member(0, [&](const auto& call) {
    const std::uint64_t before = allocations();
    for ([[maybe_unused]] const auto turn : state) {
      call();
    }
    state.counters["allocations"] = {static_cast<double>(allocations() - before),
                                     benchmark::Counter::kAvgIterations};
  });
}

BENCHMARK_CAPTURE(allReduce, cpu_defer, LaunchPolicy::Defer, false)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK_CAPTURE(allReduce, cpu_gate, LaunchPolicy::Gate, false)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK_CAPTURE(allReduce, cpu_watch, LaunchPolicy::Watch, false)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK_CAPTURE(allReduce, cpu_predict, LaunchPolicy::Predict, false)
    ->Arg(1)
    ->Arg(2)
    ->UseRealTime();
BENCHMARK_CAPTURE(allReduce, gpu_predict, LaunchPolicy::Predict, true)
    ->Arg(1)
    ->Arg(2)
    ->UseRealTime();
BENCHMARK_CAPTURE(allReduce, gpu_gate, LaunchPolicy::Gate, true)->Arg(1)->Arg(2)->UseRealTime();
BENCHMARK_CAPTURE(allReduce, gpu_watch, LaunchPolicy::Watch, true)->Arg(1)->Arg(2)->UseRealTime();

}  // namespace
}  // namespace checked_nccl::test
