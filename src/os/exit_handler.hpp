#pragma once

// What the checker changes about the process's call of `exit`.

#include <memory>

namespace checked_nccl::process_exit {

/// The status of a process that is ended because an error cannot reach its program.
inline constexpr int kStatus = 70;

/// Ends the process with `kStatus`, and runs nothing.
void now();

/// Turns status 0 into `kStatus`.
void fail();

/// While the result is held, `exit` flushes the C streams and ends the process with its status, but
/// runs no earlier handler and no destructor of a static object.
///
/// It is for a backend that is still busy. Its threads would crash on what those take away, and
/// CUDA's own handler would wait for its kernels.
std::shared_ptr<void> skipTeardown();

}  // namespace checked_nccl::process_exit
