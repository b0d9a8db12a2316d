#pragma once

#include <pybind11/pybind11.h>

namespace checked_nccl {

/// The way from reports and notices to Python's logging, and to `on_finding` callbacks.
void bindFindings(pybind11::module_& module);

/// `ReplicaWatch` and `compare_replicas`.
void bindReplicas(pybind11::module_& module);

}  // namespace checked_nccl
