#pragma once

#include "c10d/checks/value_probe.hpp"
#include "c10d/launch/forwarding_work.hpp"
#include "runtime/channel/channel.hpp"

namespace checked_nccl {

/// Makes a CPU call under CHECKED_NCCL=observe: at once, and with the caller's own arguments. The
/// Work does what the inner one does, and lets the channel see it. `probe` may be null.
WorkPtr observeOnCpu(const std::shared_ptr<Channel>& channel, const StepCall& call,
                     FunctionRef<WorkPtr()> now, std::optional<Time> timeout, ValueProbe* probe);

}  // namespace checked_nccl
