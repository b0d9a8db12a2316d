#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "c10d/backend/process_group_checked.hpp"
#include "c10d/checks/replica_watch.hpp"
#include "python/python_interpreter.hpp"
#include "python/sites.hpp"

namespace checked_nccl {
namespace {

namespace py = pybind11;

/// From tuples of a name, a tensor, a place, and the number of a `Standing`.
std::vector<Replica> toReplicas(const py::handle& items) {
  std::vector<Replica> replicas;
  for (const py::handle item : items) {
    const auto fields = item.cast<py::tuple>();
    // Without its Python object, the tensor can be dropped without the GIL.
    replicas.push_back({utf8(py::str(fields[0]).ptr()), pinned(fields[1].cast<at::Tensor>()),
                        fields[2].cast<std::size_t>(),
                        static_cast<Standing>(fields[3].cast<std::uint8_t>())});
  }
  return replicas;
}

/// `look` returns the replicas, and a dictionary of the optimizers' settings.
ModelView viewThrough(const py::function& look) {
  const py::gil_scoped_acquire gil;
  const py::tuple seen = look();
  ModelView view{toReplicas(seen[0])};
  for (const auto& [name, value] : seen[1].cast<py::dict>()) {
    view.settings.push_back({utf8(name.ptr()), utf8(value.ptr())});
  }
  return view;
}

}  // namespace

void bindReplicas(py::module_& module) {
  using Released = py::call_guard<py::gil_scoped_release>;
  py::class_<ReplicaWatch>(module, "ReplicaWatch")
      .def(py::init([](ProcessGroupChecked& backend, const py::str& subject, const py::str& shapes,
                       bool underDdp) {
        std::string name = utf8(subject.ptr());
        const std::string description = utf8(shapes.ptr());
        const py::gil_scoped_release released;
        return std::make_unique<ReplicaWatch>(backend.channel(), *backend.checker().traits().gpu,
                                              std::move(name), description, underDdp);
      }))
      .def("begin_pass", &ReplicaWatch::beginPass, Released())
      .def(
          "end_pass",
          [](ReplicaWatch& watch, bool synced, bool hooked, const py::function& look) {
            watch.endPass(synced, hooked, [&] { return viewThrough(look); });
          },
          Released())
      .def(
          "before_step",
          [](ReplicaWatch& watch, std::uint64_t optimizer, const std::vector<double>& rates,
             const py::function& look) {
            watch.beforeStep(optimizer, rates, [&] { return viewThrough(look); });
          },
          Released())
      .def("after_step", &ReplicaWatch::afterStep, Released())
      .def("note_load", &ReplicaWatch::noteLoad, Released());
  module.def("compare_replicas", [](ProcessGroupChecked& backend, const py::list& replicas) {
    backend.checker().compareReplicas(toReplicas(replicas));
  });
}

}  // namespace checked_nccl
