#pragma once

#include <filesystem>
#include <vector>

namespace checked_nccl {

/// As far as they can be listed.
inline std::vector<std::filesystem::directory_entry> entriesOf(
    const std::filesystem::path& folder) {
  std::vector<std::filesystem::directory_entry> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(*entry);
  }
  return entries;
}

}  // namespace checked_nccl
