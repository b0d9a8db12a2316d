// Makes a Python thread raise before it runs another instruction, although it is blocked in C.
//
// A trace function on that thread does so at its next event. But from Python 3.11 the instruction
// after the blocked one may lie outside its `try` or `with`. So the blocked one is made to fail
// too, by a stand-in exception that the trace function replaces: an asynchronous one, which a call
// checks for, and one that is already set, which an operator such as `if tensor:` finds.

#include <pthread.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <unistd.h>

#include <map>

#include "c10d/cuda/thread_waits.hpp"
#include "python/classify.hpp"
#include "python/python_interpreter.hpp"
#include "runtime/enforce/enforcer.hpp"

namespace checked_nccl {
namespace {

struct Armed {
  std::shared_ptr<Tripwire> wire;
  unsigned long ident = 0;
  py::object frame;
  bool inBackward = false;
  // What the program had set.
  py::object frameTrace;
  py::object tracesOpcodes;
  Py_tracefunc trace = nullptr;
  py::object traceArgument;
};

/// By the threads' ids. Guarded by the GIL.
std::map<std::int64_t, Armed>& armedThreads() {
  static auto* const threads = new std::map<std::int64_t, Armed>;
  return *threads;
}

thread_local std::exception_ptr putOffError;

bool inBackwardPass() { return torch::autograd::get_current_graph_task_id() != -1; }

bool isNamed(const py::handle& frame, const char* name) {
  return py::str(name).equal(frame.attr("f_code").attr("co_name"));
}

bool runsBackward(const py::handle& frame) { return isNamed(frame, kEngineFunction); }

bool destroysGroups(py::object frame) {
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    if (isNamed(frame, "destroy_process_group") &&
        frame.attr("f_globals").contains("_unregister_all_process_groups")) {
      return true;
    }
  }
  return false;
}

struct Running {
  unsigned long ident;
  py::object frame;
};

/// The threads that have frames, by their ids. None of them can end before the GIL is let go.
std::map<std::int64_t, Running> runningThreads() {
  std::map<std::int64_t, Running> threads;
  for (const auto& [key, frame] : py::dict(py::handle(PySys_GetObject("_current_frames"))())) {
    const auto ident = key.cast<unsigned long>();
    if (clockid_t clock = 0; ::pthread_getcpuclockid(ident, &clock) == 0) {
      // Linux makes a thread's clock from its id.
      threads[~(clock >> 3)] = {ident, py::reinterpret_borrow<py::object>(frame)};
    }
  }
  return threads;
}

std::vector<PyThreadState*> threadStates() {
  std::vector<PyThreadState*> states;
  for (PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       state != nullptr; state = PyThreadState_Next(state)) {
    states.push_back(state);
  }
  return states;
}

PyThreadState* stateOf(unsigned long ident) {
  const std::vector<PyThreadState*> states = threadStates();
  const auto found = std::ranges::find(states, ident, &PyThreadState::thread_id);
  return found != states.end() ? *found : nullptr;
}

void setTrace(PyThreadState* state, Py_tracefunc trace, PyObject* argument) {
#if PY_VERSION_HEX < 0x030C0000
  _PyEval_SetTrace(state, trace, argument);
#else
  // Python sets one only for the calling thread, and counts the threads that have one.
  PyThreadState* own = PyThreadState_Get();
  const Py_tracefunc ownTrace = own->c_tracefunc;
  const auto ownArgument = py::reinterpret_borrow<py::object>(own->c_traceobj);
  PyEval_SetTrace(trace, argument);
  if (state != own) {
    std::swap(own->c_tracefunc, state->c_tracefunc);
    std::swap(own->c_traceobj, state->c_traceobj);
    PyEval_SetTrace(ownTrace, ownArgument.ptr());
  }
#endif
}

/// Python looks for it as the blocked instruction returns.
void setStandIn(PyThreadState* state) {
#if PY_VERSION_HEX < 0x030C0000
  PyObject*& raised = state->curexc_type;
  raised = raised != nullptr ? raised : Py_NewRef(PyExc_RuntimeError);
#else
  PyObject*& raised = state->current_exception;
  raised = raised != nullptr ? raised : PyObject_CallNoArgs(PyExc_RuntimeError);
#endif
}

/// Python lowers its flag for an asynchronous exception only as it raises one. Left up, that slows
/// every thread, and on 3.11 hangs one that is traced. So a loop is run to raise it.
void dropStandIns() {
  PyErr_Clear();
  const py::dict scope;
  PyThreadState_SetAsyncExc(PyThreadState_Get()->thread_id, PyExc_RuntimeError);
  Py_XDECREF(PyRun_String("for _ in (0, 0): pass", Py_file_input, scope.ptr(), scope.ptr()));
  PyErr_Clear();
}

int onEvent(PyObject* /*argument*/, PyFrameObject* frame, int event, PyObject* /*detail*/);

void disarm(std::map<std::int64_t, Armed>::iterator entry) {
  const bool own = entry->first == threadId();
  const Armed armed = std::move(armedThreads().extract(entry).mapped());
  own ? dropStandIns() : void();
  armed.frame.attr("f_trace_opcodes") = armed.tracesOpcodes;
  armed.frame.attr("f_trace") = armed.frameTrace;
  for (PyThreadState* state : threadStates()) {
    const auto isArmed = [&](const auto& other) {
      return other.second.inBackward || other.second.ident == state->thread_id;
    };
    if (state->thread_id == armed.ident) {
      setTrace(state, armed.trace, armed.traceArgument.ptr());
    } else if (state->c_tracefunc == onEvent && std::ranges::none_of(armedThreads(), isArmed)) {
      setTrace(state, nullptr, nullptr);
    }
  }
}

int onEvent(PyObject* /*argument*/, PyFrameObject* frame, int event, PyObject* /*detail*/) {
  auto entry = armedThreads().find(threadId());
  if (entry == armedThreads().end() && inBackwardPass()) {
    entry = std::ranges::find_if(armedThreads(), [](auto& each) { return each.second.inBackward; });
  }
  if (entry == armedThreads().end()) {
    return 0;
  }
  try {
    const std::shared_ptr<Tripwire> wire = entry->second.wire;
    disarm(entry);
    std::exception_ptr error;
    interpreter().unlocked([&] { error = wire->raise(); });
    // Python only prints what an `atexit` handler raises.
    if (PythonInterpreter::instance().mainThreadEnded() && threadId() == ::getpid()) {
      Enforcer::failExitStatus();
    }
    if (interpreter().putOff(error)) {
      return 0;
    }
    std::rethrow_exception(error);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
  }
  if (event == PyTrace_EXCEPTION) {  // The stand-in has this frame's entry.
    PyTraceBack_Here(frame);
  }
  return -1;
}

void arm(const std::shared_ptr<Tripwire>& wire) {
  const std::map<std::int64_t, Running> threads = runningThreads();
  const auto found = threads.find(wire->thread.id);
  if (found == threads.end() || armedThreads().contains(wire->thread.id)) {
    return;
  }
  const auto& [ident, frame] = found->second;
  Armed armed{wire,
              ident,
              frame,
              runsBackward(frame),
              frame.attr("f_trace"),
              frame.attr("f_trace_opcodes")};
  const bool failsAtOnce = !armed.inBackward && !destroysGroups(frame);
  PyThreadState* state = stateOf(ident);
  if (state == nullptr || !wire->wanted) {
    return;
  }
  // A thread that has a trace function only for another's backward pass had none before.
  armed.trace = state->c_tracefunc != onEvent ? state->c_tracefunc : nullptr;
  armed.traceArgument = py::reinterpret_borrow<py::object>(state->c_traceobj);
  // Python 3.12 needs the flag first, and later ones need it last, beside an `f_trace`.
  frame.attr("f_trace_opcodes") = true;
  setTrace(state, onEvent, nullptr);
  frame.attr("f_trace") = py::handle(PyExc_RuntimeError);
  frame.attr("f_trace_opcodes") = true;
  if (failsAtOnce) {
    PyThreadState_SetAsyncExc(ident, PyExc_RuntimeError);
    wire->thread.waitsForGpu ? setStandIn(state) : void();
  }
  // Its hooks and functions run on torch's threads, which have no frames in between.
  for (PyThreadState* other : armed.inBackward ? threadStates() : std::vector<PyThreadState*>{}) {
    if (other->c_tracefunc == nullptr && other != PyThreadState_Get()) {
      setTrace(other, onEvent, nullptr);
    }
  }
  armedThreads().emplace(wire->thread.id, std::move(armed));
}

}  // namespace

std::vector<ProgramThread> PythonInterpreter::armableThreads(
    const std::set<std::int64_t>& callers) {
  std::vector<ProgramThread> threads;
  enter([&] {
    for (const auto& [id, running] : runningThreads()) {
      threads.push_back({id, id == ::getpid(), runsBackward(running.frame)});
    }
  });
  for (ProgramThread& thread : threads) {
    thread.waitsForGpu =
        thread.waitsForGpu || isInCuda(nativeStackOf(thread.id, callers.contains(thread.id)));
  }
  return threads;
}

void PythonInterpreter::update(const std::shared_ptr<Tripwire>& wire) {
  enter([&] {
    const auto entry = armedThreads().find(wire->thread.id);
    if (wire->wanted) {
      arm(wire);
    } else if (entry != armedThreads().end() && entry->second.wire == wire) {
      disarm(entry);
    }
  });
}

std::vector<std::int64_t> PythonInterpreter::catchers() {
  std::vector<std::int64_t> threads;
  if (inBackwardPass()) {
    enter([&] {
      for (const auto& [id, running] : runningThreads()) {
        runsBackward(running.frame) ? threads.push_back(id) : void();
      }
    });
  }
  return threads;
}

bool PythonInterpreter::putOff(const std::exception_ptr& error) {
  bool destroying = false;
  enter([&] {
    destroying = destroysGroups(
        py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
  });
  putOffError = destroying && !putOffError ? error : putOffError;
  return destroying;
}

void bindTripwires(py::module_& module) {
  module.def("raise_put_off", [] {
    if (const std::exception_ptr error = std::exchange(putOffError, nullptr)) {
      std::rethrow_exception(error);
    }
  });
  module.def("arm", [](std::int64_t thread, const std::string& text) {
    const auto wire = std::make_shared<Tripwire>();
    wire->thread = {.id = thread, .waitsForGpu = true};
    wire->raise = [text] {
      return Enforcer::errorOf(std::make_shared<Report>(Report{.text = text}));
    };
    interpreter().update(wire);
  });
}

}  // namespace checked_nccl
