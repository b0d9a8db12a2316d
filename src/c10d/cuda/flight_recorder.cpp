#include "c10d/cuda/flight_recorder.hpp"

#include <mutex>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch_features.hpp>
#include <utility>

#include "c10d/cuda/runtime.hpp"
#include "c10d/describe/torch_types.hpp"
#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

struct LastDump {
  std::mutex mutex;
  std::pair<std::uint64_t, bool> made;  ///< Of which report, and whether it had stacks.
};

void writeDump(const std::string& backendName, Rank rank, bool stacks, bool onlyActive) {
  if (isNewNccl(backendRulesOf(backendName))) {
#ifdef HAS_try_dump_fr_trace_file
    c10d::try_dump_fr_trace_file(true, stacks, onlyActive, backendName);
#endif
  } else if (const auto dump = lookUp<std::string(bool, bool, bool)>(
                 "libtorch_cuda.so", "_ZN4c10d15dump_nccl_traceB5cxx11Ebbb")) {
    c10d::DebugInfoWriter::getWriter(rank).write(dump(true, stacks, onlyActive));
  }
}

}  // namespace

void dumpFlightRecorder(const std::string& backendName, Rank rank, const Report& report,
                        bool stacks) {
  auto& last = perProcess<LastDump>();
  // A dump asks CUDA of each call, and so can hang. The program's thread must not wait for that.
  const auto lock =
      stacks ? std::unique_lock(last.mutex, std::try_to_lock) : std::unique_lock(last.mutex);
  if (!lock || (last.made.first == report.id && last.made.second >= stacks) ||
      (stacks && !c10d::getCvarBool({"TORCH_INCLUDE_STACK_TRACE"}, true)) ||
      !c10d::getCvarBool({"TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"}, true) ||
      c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 1) <= 0) {
    return;
  }
  last.made = {report.id, stacks};
  writeDump(backendName, rank, stacks, c10d::getCvarBool({"TORCH_INCLUDE_ONLY_ACTIVE"}, false));
}

}  // namespace checked_nccl
