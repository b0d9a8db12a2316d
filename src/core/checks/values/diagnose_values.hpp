#pragma once

#include <map>

#include "core/protocol/summary.hpp"
#include "core/report/report.hpp"

namespace checked_nccl {

using Summaries = std::map<Rank, SummaryPtr>;

/// The values of a call, given every member's summary, are wrong or not what the program meant.
std::optional<Finding> diagnoseValues(const Summaries& summaries);

}  // namespace checked_nccl
