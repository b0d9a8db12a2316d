#pragma once

// A finding as text, and the parts of that which its JSON has too.

#include "core/report/report.hpp"

namespace checked_nccl {

std::string layOut(const Finding& finding, const std::string& headline, bool withHistory);

/// The library frames of a row's call from where its stack parts from another row's, outermost
/// first. Empty unless that is inside a library.
Stack partingOf(const Row& row, const std::vector<Row>& rows);

/// "gather_object, for torch.distributed.checkpoint.save"
std::string inside(const Origin& origin);

/// "2026-01-31T09:30:00.250Z"
std::string utc(Time sinceEpoch);

}  // namespace checked_nccl
