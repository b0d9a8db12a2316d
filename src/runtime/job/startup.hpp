#pragma once

// Reports from before there is a job to make them.

#include "core/base/function_ref.hpp"
#include "runtime/process/settings.hpp"

namespace checked_nccl {

/// For a process that has no job to do it.
void announceAlone(const Settings& settings, Finding finding);

/// Saves the report, and throws it as the program's error.
[[noreturn]] void raiseStartupFailure(const Settings& settings, const StartupFailure& failure);

/// Waits until `connect` can reach the store at `address`. It returns why it cannot, or else "".
void awaitStore(const Settings& settings, const Process& self, const std::string& address,
                Time timeout, FunctionRef<std::string()> connect);

}  // namespace checked_nccl
