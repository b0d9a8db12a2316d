// torch's NCCL watchdog prints the stack of a call that has failed, from a thread of its own. That
// imports Inductor, which takes seconds, and crashes the process if the program ends meanwhile.

#include <torch/csrc/profiler/combined_traceback.h>

#include <torch_features.hpp>

#include "python/python_interpreter.hpp"
#include "python/sites.hpp"

namespace checked_nccl {
namespace {

using Traceback = torch::CapturedTraceback;
using PyFrames = std::vector<Traceback::PyFrame>;

/// Stands in front of torch's own. On a thread that is not Python's it gives the same frames, but
/// imports nothing, and does not enter an interpreter that is ending.
class Symbolizer final : public Traceback::Python {
 public:
  Symbolizer() {
    Traceback::addPythonUnwinder(this);
    // Out of the list, since an empty stack would be gathered again by the next.
    torch_ = std::exchange(next_, nullptr);
  }

  void appendSymbolized(const PyFrames& frames, torch::SymbolizedTracebacks& result) override {
    if (PyGILState_GetThisThreadState() != nullptr) {
      return torch_->appendSymbolized(frames, result);
    }
    const auto append = [&](torch::unwind::Frame frame) {
      result.tracebacks.push_back({result.all_frames.size()});
      result.all_frames.push_back(std::move(frame));
    };
    const bool entered = PythonInterpreter::instance().enter([&] {
      // It adds the sources of compiled code, if there can be any.
      if (PyDict_GetItemString(PyImport_GetModuleDict(), "torch._inductor.codecache") != nullptr) {
        return torch_->appendSymbolized(frames, result);
      }
      for (const auto& [pointer, lasti] : frames) {
        auto* code = static_cast<PyCodeObject*>(pointer);
        append({utf8(code->co_filename), utf8(code->co_name),
                static_cast<std::uint64_t>(PyCode_Addr2Line(code, lasti))});
      }
    });
    for (std::size_t left = entered ? 0 : frames.size(); left != 0; --left) {
      append({"??", "??", 0});
    }
  }

  PyFrames gather() override { return torch_->gather(); }
  void release(PyFrames& frames) override { torch_->release(frames); }
  int traverse(PyFrames& frames, Traceback::visitproc visit, void* argument) override {
    return torch_->traverse(frames, visit, argument);
  }
  int clear(PyFrames& frames) override { return torch_->clear(frames); }
#ifdef HAS_combined_traceback_canGather
  bool canGather() override { return torch_->canGather(); }
#endif
#ifdef HAS_combined_traceback_gatherForwardTraceback
  std::vector<std::string> gatherForwardTraceback() override {
    return torch_->gatherForwardTraceback();
  }
#endif

 private:
  Traceback::Python* torch_ = nullptr;
};

}  // namespace

void guardSymbolizer() { [[maybe_unused]] static auto* const symbolizer = new Symbolizer; }

}  // namespace checked_nccl
