#include "os/fork_guard.hpp"
#include "os/os.hpp"
#include "python/python_interpreter.hpp"
#include "python/sites.hpp"
#include "runtime/monitor/reporter.hpp"

namespace checked_nccl {
namespace {

/// Calls `function(text, flags)` if `wanted` says so once the GIL is there, and returns whether the
/// result is true. A result that is text goes to `said`.
bool callPython(PyObject* function, const std::string& text, int flags, FunctionRef<bool()> wanted,
                std::string* said = nullptr) {
  bool agreed = false;
  // It runs the program's code, so nothing here may have a destructor.
  PythonInterpreter::instance().enter([&] {
    PyObject* result =
        wanted() ? PyObject_CallFunction(function, "si", text.c_str(), flags) : nullptr;
    agreed = result == Py_True;
    if (said != nullptr && result != nullptr && PyUnicode_Check(result)) {
      *said = utf8(result);
    }
    Py_XDECREF(result);
    PyErr_Clear();
  });
  return agreed;
}

/// Leaves to stderr whatever Python's logging does not print, or does not print in time.
class PythonLog final : public Log {
 public:
  explicit PythonLog(PyObject* function) : function_(function) {}

  void show(const std::string& text, bool isError, bool fresh) override {
    if (!pass(text, kStreams | (fresh ? kOthers : 0) | (isError ? kError : 0), false)) {
      printLine(text);
    }
  }
  void keep(const std::string& text, bool isError, bool shown) override {
    pass(text, kFiles | (shown ? 0 : kOthers) | (isError ? kError : 0), true);
  }

 private:
  /// As in _findings.py: which handlers are to get a text, and its level.
  static constexpr int kStreams = 1, kOthers = 2, kFiles = 4, kError = 8;
  enum class Stage : std::uint8_t { Waiting, GivenUp, Running, Declined, Taken };

  /// How many of our threads have been waiting for the GIL for too long.
  struct Overdue {
    std::atomic<int> count = 0;
  };

  bool pass(const std::string& text, int flags, bool evenLate) const {
    using namespace std::chrono_literals;
    std::atomic<int>& overdue = perProcess<Overdue>().count;
    const Time start = monotonicNow();
    const Time gilLimit = overdue > 0 ? 0ms : 300ms;
    const auto stage = std::make_shared<std::atomic<Stage>>(Stage::Waiting);
    Threads::run(Task::Python, [function = function_, text, flags, evenLate, stage, &overdue] {
      const bool taken = callPython(function, text, flags, [&] {
        const bool late = stage->exchange(Stage::Running) == Stage::GivenUp;
        overdue -= late ? 1 : 0;
        return !late || evenLate;
      });
      *stage = taken ? Stage::Taken : Stage::Declined;
    });
    while (*stage < Stage::Declined && monotonicNow() < start + 5s) {
      if (Stage waiting = Stage::Waiting; monotonicNow() >= start + gilLimit &&
                                          stage->compare_exchange_strong(waiting, Stage::GivenUp)) {
        ++overdue;
        return false;
      }
      sleepFor(200us);
    }
    return *stage == Stage::Taken;
  }

  PyObject* const function_;
};

}  // namespace

void bindFindings(py::module_& module) {
  // These functions are kept for the life of the process.
  module.def("log_through",
             [](const py::function& log) { Log::current() = new PythonLog(log.inc_ref().ptr()); });
  module.def("on_finding", [](const py::function& listener) {
    addFindingListener([function = listener.inc_ref().ptr()](const Report& report) {
      std::string raised;
      callPython(function, report.json, 0, [] { return true; }, &raised);
      if (!raised.empty()) {
        throw std::runtime_error(raised);
      }
    });
  });
}

}  // namespace checked_nccl
