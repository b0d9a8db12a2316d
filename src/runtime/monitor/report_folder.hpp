#pragma once

// The files of a report folder. Each of these can block.

#include <filesystem>
#include <string>

namespace checked_nccl {

std::error_code writeAtomically(const std::filesystem::path& target, const std::string& text);

/// Whoever watches the folder keeps a seal in it. Taking its permissions away needs no space.
void breakSeals(const std::filesystem::path& folder);

/// Removes what stalls and signals have left of all but the latest jobs. Reports stay, and so do
/// the traces that belong to one or that were asked for.
void pruneEvidence(const std::filesystem::path& folder);

}  // namespace checked_nccl
