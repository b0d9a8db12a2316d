#pragma once

#include <string>

#include "core/report/report.hpp"

namespace checked_nccl {

/// Writes the dump that the watchdog of this NCCL backend would have written at its timeout, unless
/// torch's settings turn that off. It does so once for a report, and may block.
void dumpFlightRecorder(const std::string& backendName, Rank rank, const Report& report);

}  // namespace checked_nccl
