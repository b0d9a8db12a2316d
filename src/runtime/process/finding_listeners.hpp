#pragma once

#include <functional>

#include "core/report/report.hpp"
#include "runtime/process/serial_queue.hpp"

namespace checked_nccl {

/// It is called on a worker, with each report that this process gets from now on.
void addFindingListener(std::function<void(const Report&)> listener);

/// Has `queue` pass the report to the log, and then to each listener in turn once `files` are
/// written. A listener that raises, or takes too long and is left to itself, is cause to
/// `complain`.
void tellListeners(SerialQueue& queue, const SerialQueue& files, const ReportPtr& report,
                   bool shown, const std::function<void(Finding)>& complain);

/// Whether the calling thread is running a listener, and so must not wait for them.
bool insideListener();

}  // namespace checked_nccl
