#pragma once

#include <string>

#include "core/report/report.hpp"

namespace checked_nccl {

/// Writes the dump that the watchdog of this NCCL backend would have written at its timeout, unless
/// torch's settings turn that off. It may block.
///
/// `stacks` makes torch run Python and import Inductor, which crashes on a thread that the
/// interpreter's end overtakes.
void dumpFlightRecorder(const std::string& backendName, Rank rank, const Report& report,
                        bool stacks);

}  // namespace checked_nccl
