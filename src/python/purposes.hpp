#pragma once

// What DDP, FSDP and the libraries of metrics are doing at a call. Equal purposes are one object,
// so that calls can be cached by its address.

#include <pybind11/pybind11.h>

#include "python/classify.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

/// Marks the calling thread's calls in `group`: those of one forward pass, or those that it makes
/// inside backward passes from now on. An empty `phase` ends that.
void setDdpPass(Id group, const std::string& model, const std::string& phase, std::uint64_t step);

/// Whether any thread has ever been in one, which is quicker to ask.
bool anyDdpPass();

/// Fills in the purpose and the step, if the calling thread is in such a pass.
[[gnu::noinline]] void addDdpPurpose(Caller& caller, Id group, Op op, bool ofIntegers,
                                     const PythonSite& site);

/// `hook` finds the module among the thread's frames. Once it has, FSDP2's need no GIL.
[[gnu::noinline]] PurposePtr fsdpPurpose(const pybind11::object& hook, Id group, Op op,
                                         const PythonSite& site);

/// One of FSDP2's objects has been freed, so that its address may come to mean another.
void forgetFsdpUnits();

[[gnu::noinline]] PurposePtr metricPurpose(const pybind11::object& hook);

}  // namespace checked_nccl
