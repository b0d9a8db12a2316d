#include "runtime/reporter.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/text.hpp"
#include "runtime/process.hpp"
#include "transport/host.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

/// Every rank writes the same bytes under the same name, so a shared folder ends with one file.
std::error_code writeAtomically(const fs::path& folder, const Report& report) {
  const fs::path target = folder / cat("report-", std::hex, report.id, ".json");
  const fs::path partial = folder / cat(".partial-", std::hex, randomNumber());
  std::error_code error;
  if (fs::exists(target, error)) {
    return {};
  }
  fs::create_directories(folder, error);
  if (error) {
    return error;
  }
  std::ofstream file(partial);
  file << report.json << '\n';
  file.close();
  if (file) {
    fs::rename(partial, target, error);
  } else {
    error.assign(errno != 0 ? errno : EIO, std::generic_category());
  }
  std::error_code ignored;
  fs::remove(partial, ignored);
  return error;
}

}  // namespace

Reporter::Record& Reporter::record(const ReportPtr& report) {
  const auto [found, fresh] = records_.try_emplace(report->id, Record{report});
  if (fresh && !folder_.empty()) {
    if (const std::error_code error = writeAtomically(folder_, *report)) {
      printLine(cat("checked_nccl: warning: cannot write the report to CHECKED_NCCL_REPORT_DIR=",
                    printable(folder_), ": ", error.message()));
    }
  }
  return found->second;
}

void Reporter::save(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  record(report);
}

void Reporter::print(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(record(report).printed, true)) {
    printLine(report->text);
  }
}

bool Reporter::printAll() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, entry] : records_) {
    if (!std::exchange(entry.printed, true)) {
      printLine(entry.report->text);
    }
  }
  return !records_.empty();
}

void Reporter::markDelivered(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  record(report).delivered = true;
}

bool Reporter::delivered(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  return record(report).delivered;
}

}  // namespace checked_nccl
