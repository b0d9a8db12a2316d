// checked_nccl._C. python/checked_nccl/_C.pyi describes it from Python's side.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/graph_recording.hpp"
#include "c10d/process_group_checked.hpp"
#include "c10d/store_adapter.hpp"
#include "c10d/tensor_spec.hpp"
#include "c10d/watchdog.hpp"
#include "os/exit_handler.hpp"
#include "python/python_interpreter.hpp"
#include "python/sites.hpp"

namespace checked_nccl {
namespace {

using StorePtr = c10::intrusive_ptr<c10d::Store>;
using Milliseconds = std::chrono::milliseconds;
using Unlocked = py::call_guard<py::gil_scoped_release>;

std::string text(const py::handle& value) { return utf8(py::str(value).ptr()); }

std::vector<std::string> texts(const py::handle& values) {
  std::vector<std::string> all;
  for (const py::handle value : values) {
    all.push_back(text(value));
  }
  return all;
}

void configure(const py::object& hidden, const py::str& stdlib, unsigned long mainThread,
               py::object errorType, py::object currentException, py::object threads,
               py::object fsdpPurpose, py::object nonFiniteGradients) {
  PyThreadState* main = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  while (main != nullptr && main->thread_id != mainThread) {
    main = PyThreadState_Next(main);
  }
  configureSites(texts(hidden), text(stdlib), main);
  PythonInterpreter::instance().configure({std::move(errorType), std::move(currentException),
                                           std::move(threads), std::move(fsdpPurpose),
                                           std::move(nonFiniteGradients)});
}

/// Closes every job. Returns whether a call failed without the program ever asking about it.
bool leave(const py::object& description) {
  const std::optional<Raised> raised = toRaised(description);
  const py::gil_scoped_release released;
  return Job::exitAll(raised);
}

std::shared_ptr<Context> extendedContext(const py::object& label, bool unchecked,
                                         const py::object& parameters) {
  const ContextPtr outer = PythonInterpreter::context();
  auto context = std::make_shared<Context>(outer ? *outer : Context{});
  if (!label.is_none()) {
    context->marks.label += (context->marks.label.empty() ? "" : "/") + text(label);
  }
  context->marks.unchecked = context->marks.unchecked || unchecked;
  for (const py::handle item : parameters) {
    const auto pair = item.cast<py::tuple>();
    context->marks.parameters.push_back({text(pair[0]), spell(pair[1].cast<at::Tensor>())});
  }
  return context;
}

void bindContext(py::module_& module) {
  // NOLINTNEXTLINE(bugprone-unused-raii)
  py::class_<Context, std::shared_ptr<Context>>(module, "Context");
  module.def("extended_context", &extendedContext);
  module.def("context_with_values",
             [](bool finite, bool result, bool untouched, std::uint64_t every) {
               std::shared_ptr<Context> context = extendedContext(py::none(), false, py::list());
               context->values = {finite, result, untouched, every};
               return context;
             });
  module.def("set_loss_is_scaled", [](bool scaled) { lossIsScaled() = scaled; });
  module.def("swap_context", [](const std::optional<std::shared_ptr<Context>>& context) {
    const ContextPtr before = PythonInterpreter::context();
    PythonInterpreter::setContext(context.value_or(nullptr));
    return std::const_pointer_cast<Context>(before);
  });
}

void bindJob(py::module_& module) {
  py::class_<Settings>(module, "Settings")
      .def(py::init(&Settings::fromEnvironment))
      .def_readonly("enabled", &Settings::enabled)
      .def_readonly("warnings", &Settings::warnings)
      .def(
          "compare",
          [](const Settings& settings, StorePtr store, const Ranks& members, Rank rank,
             Milliseconds timeout) {
            StoreAdapter adapter(std::move(store));
            meet(adapter, settings.meetingOf(members, rank, clampedTime(timeout)), nullptr);
          },
          Unlocked());

  py::class_<Job, std::shared_ptr<Job>>(module, "Job")
      .def(py::init(&Job::start))
      .def_property_readonly("over", &Job::over)
      .def_property_readonly("meeting_id", &Job::meetingId)
      .def_property_readonly("gloo_address", &Job::glooAddress)
      .def("stats", &Job::stats, Unlocked())
      .def("save_trace",
           [](Job& job, const std::optional<std::string>& folder) {
             const std::string& where = folder ? *folder : job.settings().reportDir;
             const std::string path = saveTraceFile(where.empty() ? "." : where, job.trace());
             return py::bytes(path);
           })
      .def("note_creation", [](Job& job, const std::string& name,
                               Ranks members) { job.noteCreation(name, std::move(members)); })
      .def(
          "meet",
          [](Job& job, StorePtr store, const Ranks& members, Milliseconds timeout, bool nccl,
             bool gloo) {
            StoreAdapter adapter(std::move(store));
            job.meet(adapter, members, clampedTime(timeout), {nccl, gloo});
          },
          Unlocked())
      .def("open", [](Job& job, const std::string& name, const py::str& description,
                      const std::string& device, const Ranks& members, Milliseconds timeout,
                      bool checkCreation) {
        return job.open(
            {name, text(description), device, members, clampedTime(timeout), checkCreation});
      });
}

void bindChannel(py::module_& module) {
  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel")
      .def(
          "agree_on_creation",
          [](Channel& channel, const std::optional<StorePtr>& store, const std::string& name,
             const std::optional<c10::Device>& gpu, std::optional<bool> gpuChoice) {
            StoreAdapter adapter(store.value_or(StorePtr()));
            agreeOnCreation(channel, store ? &adapter : nullptr, name,
                            gpu ? GpuClaim{Gpu::cuda().identity(*gpu), gpu->str()} : GpuClaim{},
                            !gpuChoice   ? GpuChoice::Unasked
                            : *gpuChoice ? GpuChoice::Chosen
                                         : GpuChoice::NotChosen);
            return channel.allChoseGpu();
          },
          Unlocked())
      .def("abandon",
           [](Channel& channel) {
             const std::optional<Raised> raised = interpreter().raised();
             const py::gil_scoped_release released;
             channel.close(raised);
           })
      .def(
          "set_purpose",
          [](const Channel& channel, const py::str& what, const py::str& model, std::string phase) {
            PythonInterpreter::setPurpose(channel.group(),
                                          {text(what), text(model), std::move(phase)});
          })
      .def("set_model",
           [](const Channel& channel, const py::str& name, std::uint64_t forwards,
              std::uint64_t unsynced, std::uint64_t steps, std::uint64_t dropped, bool inNoSync,
              bool evaluating, const py::list& unused, const py::list& twice) {
             channel.job()->setModel({text(name), channel.group(), forwards, unsynced, steps,
                                      dropped, inNoSync, evaluating, texts(unused), texts(twice)});
           })
      .def("drop_model", [](const Channel& channel,
                            const py::str& name) { channel.job()->dropModel(text(name)); })
      .def("report_unreduced", [](Channel& channel, const py::str& why, const py::object& frames) {
        Call call{.op = Op::Unreduced, .flaw = {text(why)}};
        call.site = frames.is_none() ? interpreter().site() : makeSite(toStack(frames));
        const py::gil_scoped_release released;
        channel.runBlocking(std::make_shared<const Call>(std::move(call)), [] {});
      });
}

py::object innerOf(const ProcessGroupChecked& self) { return py::cast(self.inner()); }

c10::intrusive_ptr<ProcessGroupChecked> makeChecked(const py::object& object,
                                                    std::shared_ptr<Channel> channel,
                                                    const std::string& name,
                                                    const std::string& device,
                                                    const StorePtr& store, bool barrierWaitsForGpu,
                                                    const py::object& childOptions) {
  auto backend = object.cast<BackendPtr>();
  // Not every backend has a name of its own, but "nccl" is registered for different ones.
  const Dialect dialect = dialectOf(isNccl(dialectOf(name)) ? backend->getBackendName() : name);
  BackendTraits traits{.dialect = dialect,
                       .device = c10::Device(device).type(),
                       .owner = PythonInterpreter::instance().keep(object),
                       .store = isNccl(dialect) ? std::make_shared<StoreAdapter>(store) : nullptr,
                       .barrierWaitsForGpu = barrierWaitsForGpu};
  if (!childOptions.is_none()) {
    traits.childOptions = [make = py::handle(childOptions),
                           kept = PythonInterpreter::instance().keep(childOptions)] {
      const py::gil_scoped_acquire gil;
      return make().cast<OptionsPtr>();
    };
  }
  return c10::make_intrusive<ProcessGroupChecked>(std::move(backend), std::move(channel),
                                                  std::move(traits));
}

void bindBackend(py::module_& module) {
  using Checked = ProcessGroupChecked;
  py::class_<Checked, c10::intrusive_ptr<Checked>, c10d::Backend> type(module,
                                                                       "ProcessGroupChecked");
  type.def(py::init(&makeChecked))
      .def_property_readonly("inner", &Checked::inner)
      .def_property_readonly("channel", &Checked::channel)
      // Backend's own property would hide the fields that the inner class adds.
      .def_property_readonly(
          "options", [](const Checked& self) { return py::object(innerOf(self).attr("options")); })
      .def_property_readonly("over_nccl",
                             [](Checked& self) { return isNccl(self.checker().traits().dialect); })
      .def("share_barriers", &Checked::shareBarriers)
      .def_property_readonly("shares_barriers", &Checked::sharesBarriers)
      .def("announce_split", &Checked::announceSplit)
      .def("announce_new_group",
           [](Checked& self, const std::vector<int>& ranks, Milliseconds timeout) {
             self.checker().agreeOnSplit(Op::SplittingNewGroup, ranks, timeout);
           })
      .def("claim_name_late",
           [](Checked& self, const std::string& name, const py::str& description) {
             self.checker().gpuPath().claimNameLate(name, text(description));
           })
      .def("connect_late",
           [](Checked& self, c10::Device device) { self.checker().gpuPath().connectLate(device); })
      .def("_set_default_timeout", &Checked::setTimeout, Unlocked())
#ifndef HAS_Backend_addEphemeralTimeout
      .def("_add_ephemeral_timeout",
           [](Checked& self, Milliseconds extra) {
             innerOf(self).attr("_add_ephemeral_timeout")(extra);
             self.extendTimeout(extra);
           })
#endif
#ifndef HAS_Backend_startTimeEstimate
      .def("_start_time_estimate",
           [](Checked& self) {
             self.beginSimulating([&] { innerOf(self).attr("_start_time_estimate")(); });
           })
      .def("_end_time_estimate",
           [](Checked& self) {
             self.endSimulating();
             return innerOf(self).attr("_end_time_estimate")();
           })
#endif
      .def("__getattr__", [](Checked& self, const py::str& name) {
        constexpr std::array kNeedCommunicator = {"_comm_ptr", "comm_ptr", "register_mem_pool"};
        if (std::ranges::count(kNeedCommunicator, text(name)) != 0) {
          interpreter().unlocked([&] { self.checker().gpuPath().connect(); });
        }
        return py::object(innerOf(self).attr(name));
      });

  // isinstance also goes by `__class__`, and torch and others guard NCCL's safety code with it.
  // Assigning to that name would change the type's own class, so it goes into the dictionary.
  const py::cpp_function innerType([](const Checked& self) { return py::type::of(innerOf(self)); });
  auto* const raw = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::reinterpret_borrow<py::dict>(raw->tp_dict)["__class__"] =
      py::module_::import("builtins").attr("property")(innerType);
  PyType_Modified(raw);
}

void bindGraphs(py::module_& module) {
  py::class_<GraphRecording, std::shared_ptr<GraphRecording>>(module, "GraphRecording")
      .def(py::init([] { return GraphRecording::begin(Gpu::cuda()); }))
      .def("replay", [](GraphRecording& recording, const py::function& launch) {
        if (recording.empty()) {
          launch();
          return;
        }
        const Caller caller = interpreter().caller(0, Op::Barrier, {}, false);
        const py::gil_scoped_release released;
        recording.replay(caller, [&] {
          const py::gil_scoped_acquire gil;
          launch();
        });
      });
}

}  // namespace
}  // namespace checked_nccl

PYBIND11_MODULE(_C, module) {
  using namespace checked_nccl;
  module.def("configure", &configure);
  module.def("leave", &leave);
  module.def("cuda_functions_found", &cudaFunctionsFound);
  module.def("gpu_in_use", [] { return Gpu::cuda().inUse(); });
  module.def("skip_watchdog_abort", &watchdog::skipAbortBeforeEnding);
  module.def("retire", [] { PythonInterpreter::instance().retire(); });
  module.def("fail_exit_status", &process_exit::fail);
  module.def("announce", [](const py::object& description) {
    if (const std::optional<Raised> raised = toRaised(description)) {
      Job::announceAll(*raised);
    }
  });
  module.def("report_for",
             [](const py::str& message) { return PythonInterpreter::reportFor(text(message)); });
  bindContext(module);
  bindJob(module);
  bindChannel(module);
  bindBackend(module);
  bindGraphs(module);
}
