#include "python/findings.hpp"

#include <cxxabi.h>

#include "os/fork_guard.hpp"
#include "os/output.hpp"
#include "python/python_interpreter.hpp"
#include "runtime/process/finding_listeners.hpp"

namespace checked_nccl {
namespace {

/// Calls `function(text, flag)` if `wanted` says so once the GIL is there, and returns whether the
/// result is true.
///
/// The function runs the program's code, which may outlast the interpreter. That then ends the
/// thread by unwinding it, so nothing here has a destructor, and the thread is parked.
bool callPython(PyObject* function, const std::string& text, bool flag,
                FunctionRef<bool()> wanted) {
  if (PythonInterpreter::instance().retired()) {
    return false;
  }
  try {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* result =
        wanted() ? PyObject_CallFunction(function, "si", text.c_str(), int{flag}) : nullptr;
    const bool agreed = result == Py_True;
    Py_XDECREF(result);
    PyErr_Clear();
    PyGILState_Release(state);
    return agreed;
  } catch (const abi::__forced_unwind&) {
    sleepFor(kForever);
    throw;
  }
}

/// Leaves to stderr whatever Python's logging does not print, or does not print in time.
class PythonLog final : public Log {
 public:
  PythonLog(PyObject* keeper, PyObject* printer) : keeper_(keeper), printer_(printer) {}

  void keep(const std::string& text, bool isError) override { pass(keeper_, text, isError, true); }

  void show(const std::string& text, bool isError) override {
    if (!pass(printer_, text, isError, false)) {
      printLine(text);
    }
  }

 private:
  enum class Stage : std::uint8_t { Waiting, GivenUp, Running, Declined, Taken };

  /// How many of our threads have been waiting for the GIL for too long.
  struct Overdue {
    std::atomic<int> count = 0;
  };

  static bool pass(PyObject* function, const std::string& text, bool isError, bool evenLate) {
    using namespace std::chrono_literals;
    std::atomic<int>& overdue = perProcess<Overdue>().count;
    const Time start = monotonicNow();
    const Time gilLimit = overdue > 0 ? 0ms : 300ms;
    const auto stage = std::make_shared<std::atomic<Stage>>(Stage::Waiting);
    Threads::run(Task::Python, [=, &overdue] {
      const bool taken = callPython(function, text, isError, [&] {
        const bool late = stage->exchange(Stage::Running) == Stage::GivenUp;
        overdue -= late ? 1 : 0;
        return !late || evenLate;
      });
      *stage = taken ? Stage::Taken : Stage::Declined;
    });
    while (*stage < Stage::Declined && monotonicNow() < start + 2s) {
      if (Stage waiting = Stage::Waiting; monotonicNow() >= start + gilLimit &&
                                          stage->compare_exchange_strong(waiting, Stage::GivenUp)) {
        ++overdue;
        return false;
      }
      sleepFor(200us);
    }
    return *stage == Stage::Taken;
  }

  PyObject* const keeper_;
  PyObject* const printer_;
};

}  // namespace

void bindFindings(py::module_& module) {
  // These functions are kept for the life of the process.
  module.def("log_through", [](const py::function& keep, const py::function& show) {
    Log::current() = new PythonLog(keep.inc_ref().ptr(), show.inc_ref().ptr());
  });
  module.def("on_finding", [](const py::function& listener) {
    addFindingListener([function = listener.inc_ref().ptr()](const Report& report) {
      callPython(function, report.json, !report.warning, [] { return true; });
    });
  });
}

}  // namespace checked_nccl
