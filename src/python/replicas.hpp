#pragma once

#include <pybind11/pybind11.h>

namespace checked_nccl {

/// `ReplicaWatch` and `compare_replicas`.
void bindReplicas(pybind11::module_& module);

}  // namespace checked_nccl
