#pragma once

// What is said of GPUs that hold a call up, although the ranks have made it.

#include "core/diagnosis/wait_graph.hpp"

namespace checked_nccl {

/// "work that was queued after the all_reduce at train.py:21 and before ..."
std::string describe(const Status& status, const GpuWork& work);

/// For a rank whose GPU has not reached this call.
Row unreachedRow(const Snapshot& snapshot, Rank rank, const Wait& call);

/// Says what those of the suspects are stuck in whose own GPUs hold them up, and returns them.
Ranks blameGpuWork(const StuckCall& stuck, const Delays& delays, Time waited, Finding& finding);

/// For a call that no rank is seen to hold up. Returns whether CUDA is silent on some rank, or all
/// GPUs are inside a call, and has then completed the finding.
bool blameSilenceOrLinks(const StuckCall& stuck, const Delays& delays, Time waited,
                         Finding& finding);

}  // namespace checked_nccl
