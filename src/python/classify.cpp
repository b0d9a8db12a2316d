#include "python/classify.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <utility>

#include "core/base/containers.hpp"
#include "os/fork_guard.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kMostUserFrames = 24;
constexpr std::size_t kMostLibraryFrames = 64;

Folders& folders() {
  static auto* const value = new Folders;
  return *value;
}

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

bool isCompiled(const Frame& frame) {
  // torch makes the variable an absolute path as it compiles. The folder may hold the program too,
  // but Inductor's files are named by hashes, in subfolders of two letters.
  const char* cache = std::getenv("TORCHINDUCTOR_CACHE_DIR");
  const std::filesystem::path file = frame.file;
  const std::string stem = file.stem().string();
  const bool inCache = cache != nullptr && *cache != '\0' && frame.file.starts_with(cache) &&
                       stem.size() > 32 && file.parent_path().filename() == stem.substr(1, 2);
  return inCache || frame.file.starts_with("<eval_with_key>") || has(frame.file, "/torchinductor_");
}

bool isLibrary(const Frame& frame) {
  return has(frame.file, "/site-packages/") || has(frame.file, "/dist-packages/") ||
         (frame.file.starts_with(folders().scripts) && !frame.file.ends_with(".py"));
}

bool isHidden(const Frame& frame) {
  const auto under = [&](const std::string& folder) { return frame.file.starts_with(folder); };
  return std::ranges::any_of(folders().hidden, under) || frame.file.starts_with("<frozen ") ||
         (under(folders().stdlib) && !isLibrary(frame)) || isCompiled(frame) ||
         frame.file.ends_with("/typing_extensions.py");
}

/// The frames between a call and the code that asked torch for it.
std::span<const Frame> torchFrames(const Stack& all) {
  return {all.begin(), std::ranges::find_if_not(all, isHidden)};
}

/// A frame by which to know a feature. An empty function stands for any.
struct Landmark {
  std::string_view file;
  std::string_view function;
  Feature feature;
};

constexpr auto kLandmarks = std::to_array<Landmark>({
    {"/checkpoint/_async_thread_executor.py", "", Feature::AsyncSave},
    {"/checkpoint/_async_process_executor.py", "", Feature::AsyncSave},
    {"/checkpoint/state_dict_saver.py", "async_save", Feature::AsyncSave},
    {"/checkpoint/state_dict_saver.py", "", Feature::Save},
    {"/checkpoint/state_dict_loader.py", "", Feature::Load},
    {"/checkpoint/state_dict.py", "", Feature::StateDict},
    {"/fsdp/_state_dict_utils.py", "", Feature::StateDict},
    {"/fsdp/_optim_utils.py", "", Feature::StateDict},
    {"/_dynamo/convert_frame.py", "", Feature::Compile},
    {"/_inductor/compile_fx.py", "", Feature::Compile},
    {"/pipelining/schedules.py", "", Feature::Pipeline},
    {"/nn/modules/_functions.py", "", Feature::SyncBatchNorm},
    {"/tensor/_redistribute.py", "", Feature::DTensor},
    {"/nn/utils/clip_grad.py", "", Feature::ClipGradients},
    {"/fsdp/fully_sharded_data_parallel.py", "clip_grad_norm_", Feature::ClipGradients},
    {"/nn/parallel/distributed.py", "__init__", Feature::DdpConstructor},
    {"/zero_redundancy_optimizer.py", "consolidate_state_dict", Feature::Consolidate},
    {"/distributed/device_mesh.py", "", Feature::DeviceMesh},
});

/// The outermost one is what the program asked for.
Feature featureOf(std::span<const Frame> frames) {
  Feature feature = Feature::None;
  for (const Frame& frame : frames) {
    const auto landmark = std::ranges::find_if(kLandmarks, [&](const Landmark& mark) {
      return frame.file.ends_with(mark.file) &&
             (mark.function.empty() || mark.function == frame.function);
    });
    feature = landmark != kLandmarks.end() ? landmark->feature : feature;
  }
  return feature;
}

/// The outlines of the user's files. Guarded by the GIL.
class ControlFlows {
 public:
  std::vector<Clause> around(const Frame& frame) {
    return controlFlows_.get(frame.file, [&] { return ControlFlow(source(frame.file)); })
        .around(frame.line);
  }

 private:
  /// Empty for a file that has changed since the job began, whose lines may not be those that run.
  std::string source(const std::filesystem::path& path) const {
    constexpr std::uintmax_t kLargest = 1U << 20U;
    std::error_code error;
    if (std::filesystem::file_size(path, error) > kLargest ||
        std::filesystem::last_write_time(path, error) > began_) {
      return {};
    }
    return cat(std::ifstream(path).rdbuf());
  }

  static constexpr std::size_t kMostKept = 256;

  const std::filesystem::file_time_type began_ = std::filesystem::file_time_type::clock::now();
  BoundedCache<std::map<std::string, ControlFlow>, kMostKept> controlFlows_;
};

}  // namespace

void configureFolders(Folders given) { folders() = std::move(given); }

Stack userFrames(const Stack& all) {
  const auto libraries = static_cast<std::size_t>(std::ranges::count_if(
      all, [](const Frame& frame) { return isLibrary(frame) && !isHidden(frame); }));
  Stack stack;
  std::size_t library = 0;
  std::size_t own = 0;
  for (const Frame& frame : all) {
    // multiprocessing starts its children with `python -c`.
    const bool launcher = frame.file == "<string>" && &frame == &all.back() && all.size() > 1 &&
                          has(all[all.size() - 2].file, "/multiprocessing/");
    if (launcher || isHidden(frame)) {
      continue;
    }
    // The innermost library frames made the call, and the outermost are where stacks part.
    const bool installed = isLibrary(frame);
    const std::size_t before = installed ? library++ : own++;
    if (installed ? std::min(before, libraries - library) < kMostLibraryFrames / 2
                  : before < kMostUserFrames) {
      stack.push_back({frame.file, frame.line, frame.function, installed});
    }
  }
  return stack;
}

PythonSite classify(const Stack& all) {
  PythonSite result;
  Origin origin{.feature = featureOf(torchFrames(all))};
  const auto inC10d = [](const Frame& frame) {
    return frame.file.ends_with("/distributed/distributed_c10d.py");
  };
  for (const Frame& frame : torchFrames(all)) {
    if (inC10d(frame)) {
      origin.via = has(frame.function, "_object") ? frame.function : origin.via;
      origin.nonBlocking = has(frame.function, "isend") || frame.function == "irecv";
    }
    result.inFsdp = result.inFsdp || frame.file.ends_with("/_fsdp_param_group.py") ||
                    frame.file.ends_with("/fsdp/_runtime_utils.py");
    result.warmsUp = result.warmsUp || (frame.function.starts_with("_initialize_stage") &&
                                        frame.file.ends_with("/pipelining/schedules.py"));
    // A compiled graph has one site for all its calls, and only some ranks may be running it.
    origin.exempt = origin.exempt || isCompiled(frame);
  }
  bool onlyPlumbing = true;
  for (const Frame& frame : all) {
    if (frame.function == kEngineFunction && !std::exchange(result.inBackward, true)) {
      result.fromReducer = onlyPlumbing;
    }
    onlyPlumbing = onlyPlumbing && (inC10d(frame) || frame.file.ends_with("/c10d_logger.py") ||
                                    frame.file.ends_with("/ddp_comm_hooks/default_hooks.py"));
    const bool logged = frame.file.ends_with("/logger_connector/result.py");
    result.inMetric = result.inMetric || logged ||
                      (frame.file.ends_with("/torchmetrics/metric.py") && frame.function == "sync");
    // Join stands in for another line on purpose. Lightning reduces an epoch's values for whoever
    // reads them first, which on rank 0 is often a progress bar; their names are compared instead.
    origin.exempt = origin.exempt || frame.file.ends_with("/distributed/algorithms/join.py") ||
                    (logged && frame.function == "metrics");
  }
  Stack stack = userFrames(all);
  for (Frame& frame : stack) {
    frame.clauses =
        frame.library ? std::vector<Clause>{} : perProcess<ControlFlows>().around(frame);
  }
  result.site = makeSite(std::move(stack), std::move(origin));
  return result;
}

void describeFrames(const Stack& all, ThreadState& thread) {
  thread.stack = userFrames(all);
  thread.feature = featureOf(torchFrames(all));
  thread.inBackward = !all.empty() && all.front().function == kEngineFunction;
  // These locks poll, so the system call does not show them.
  if (!all.empty() &&
      ((has(all.front().file, "/filelock/") && has(all.front().function, "acquire")) ||
       (all.front().file.ends_with("/utils/file_baton.py") && all.front().function == "wait"))) {
    thread.blockedOn = BlockedOn::FileLock;
  }
}

}  // namespace checked_nccl
