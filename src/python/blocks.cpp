#include "python/blocks.hpp"

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

#include "os/thread_states.hpp"

namespace checked_nccl {
namespace {

namespace py = pybind11;
using at::impl::ThreadLocalPythonObjects;

constexpr const char* kOriginKey = "checked_nccl";

/// The value of the context variable. It is never changed, since tasks share it.
struct OpenBlocks {
  std::vector<BlockPtr> blocks;
  ContextPtr outer;
  std::uint64_t thread = 0;  ///< The one that set the value.
};

/// What a thread's blocks come to.
struct Merged {
  ContextPtr context;   ///< Null if it is in none.
  bool lasting = true;  ///< It holds until a block is entered or left.
};

/// Made with the first block, and kept for the life of the process.
std::atomic<PyObject*> blocksVariable = nullptr;

/// Autograd copies this to its worker threads. It names the thread that waits in `backward()`,
/// which is then in the right task.
struct BackwardCaller : c10::SafePyObject {
  explicit BackwardCaller(std::uint64_t id)
      : SafePyObject(py::none().release().ptr(), getPyInterpreter()), thread(id) {}
  std::uint64_t thread;
};

/// What a thread last found, and the two numbers that say whether it still holds.
struct Remembered {
  std::optional<std::pair<std::uint64_t, std::uint64_t>> key;
  ContextPtr context;

  template <typename Find>
  const ContextPtr& get(std::uint64_t first, std::uint64_t second, Find find) {
    if (key != std::pair(first, second)) {
      const py::gil_scoped_acquire gil;
      Merged merged = find();
      context = std::move(merged.context);
      key = merged.lasting ? std::optional(std::pair(first, second)) : std::nullopt;
    }
    return context;
  }
};

thread_local Remembered ownContext;
thread_local long blocksOnThread = 0;

/// Free-threaded Python starts a thread in a copy of its starter's context. A pool's worker would
/// then stay for ever in the blocks that were open when the pool first needed it.
bool isInInheritedContext(const PyThreadState* thread) {
  const py::object flags = py::module_::import("sys").attr("flags");
  if (!py::bool_(py::getattr(flags, "thread_inherit_context", py::none()))) {
    return false;
  }
  const py::object threads = py::module_::import("threading").attr("_active");
  return py::getattr(threads.attr("get")(thread->thread_id), "_context", py::none()).ptr() ==
         thread->context;
}

OpenBlocks blocksOf(const PyThreadState* thread) {
  PyObject* variable = blocksVariable;
  if (thread == nullptr || thread->context == nullptr ||
      PySequence_Contains(thread->context, variable) != 1) {
    return {};
  }
  const py::capsule value = py::handle(thread->context)[py::handle(variable)];
  const OpenBlocks& open = *value.get_pointer<OpenBlocks>();
  return open.thread != thread->id && isInInheritedContext(thread) ? OpenBlocks{} : open;
}

Merged contextOf(const PyThreadState* thread) {
  const OpenBlocks open = blocksOf(thread);
  Context context = open.outer ? *open.outer : Context{};
  bool lasting = true;
  for (const BlockPtr& block : open.blocks) {
    lasting = lasting && !block->isRunning;
    if (block->isRunning && !block->isRunning()) {
      continue;
    }
    CallOptions& options = context.options;
    options.label += block->label ? (options.label.empty() ? "" : "/") + *block->label : "";
    options.unchecked = options.unchecked || block->unchecked;
    std::ranges::copy(block->parameters, std::back_inserter(options.parameters));
    context.values = block->values ? block->values : context.values;
  }
  return {open.blocks.empty() ? nullptr : std::make_shared<const Context>(std::move(context)),
          lasting};
}

const ContextPtr& callbackContext() {
  static const auto* const context = new ContextPtr(new Context{{.anyLabel = true}});
  return *context;
}

/// The context outside all of this thread's blocks: that of a callback, or of a backward pass.
ContextPtr outerContext() {
  if (!threadContext() && isCallbackThread()) {  // Of a group that is not checked.
    return callbackContext();
  }
  const int pass = torch::autograd::get_current_graph_task_id();
  if (threadContext() || pass == -1 || !ThreadLocalPythonObjects::contains(kOriginKey)) {
    return threadContext();
  }
  const auto* origin =
      static_cast<const BackwardCaller*>(ThreadLocalPythonObjects::get(kOriginKey).get());
  const PyThreadState* own = PyGILState_GetThisThreadState();
  if (origin == nullptr || (own != nullptr && own->id == origin->thread)) {
    return nullptr;
  }
  thread_local Remembered carried;
  return carried.get(origin->thread, static_cast<std::uint64_t>(pass), [&] {
    PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    while (thread != nullptr && thread->id != origin->thread) {
      thread = PyThreadState_Next(thread);
    }
    return contextOf(thread);
  });
}

std::vector<BlockPtr> ownBlocks() { return blocksOf(PyThreadState_Get()).blocks; }

void setBlocks(std::vector<BlockPtr> blocks) {
  const PyThreadState* thread = PyThreadState_Get();
  const py::capsule value(new OpenBlocks{std::move(blocks), outerContext(), thread->id},
                          [](void* open) { delete static_cast<OpenBlocks*>(open); });
  if (!py::reinterpret_steal<py::object>(PyContextVar_Set(blocksVariable, value.ptr()))) {
    throw py::error_already_set();
  }
  ownContext = {};  // Filled while the GIL is held anyway, so that the next call need not take it.
  ownContext.get(thread->id, thread->context_ver, [&] { return contextOf(thread); });
}

}  // namespace

void enterBlock(const BlockPtr& block) {
  if (blocksVariable == nullptr) {
    blocksVariable = PyContextVar_New("checked_nccl", nullptr);
  }
  std::vector<BlockPtr> blocks = ownBlocks();
  blocks.push_back(block);
  setBlocks(std::move(blocks));
  ++blocksOnThread;
  ThreadLocalPythonObjects::set(kOriginKey,
                                std::make_shared<BackwardCaller>(PyThreadState_Get()->id));
}

void leaveBlock(const BlockPtr& block) {
  std::vector<BlockPtr> blocks = ownBlocks();
  if (std::erase(blocks, block) != 0) {
    setBlocks(std::move(blocks));
  }
  // Dropping it at the thread's end would take the GIL, which may be gone by then.
  blocksOnThread = std::max(blocksOnThread - 1, 0L);
  if (blocksOnThread == 0) {
    ThreadLocalPythonObjects::set(kOriginKey, nullptr);
  }
}

namespace {

[[gnu::noinline]] ContextPtr contextAmongBlocks(bool foreignThread) {
  // Only its own thread changes a thread's context, and each change of task counts in the version.
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread != nullptr && thread->context != nullptr) {
    if (const ContextPtr& own =
            ownContext.get(thread->id, thread->context_ver, [&] { return contextOf(thread); })) {
      return own;
    }
  }
  // Not every library names the threads that run its callbacks.
  ContextPtr outer = outerContext();
  return !outer && foreignThread && torch::autograd::get_current_graph_task_id() == -1
             ? callbackContext()
             : outer;
}

}  // namespace

ContextPtr currentContext(bool foreignThread) {
  return blocksVariable == nullptr ? threadContext() : contextAmongBlocks(foreignThread);
}

}  // namespace checked_nccl
