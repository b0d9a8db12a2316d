#include "runtime/monitor/reporter.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/base/text.hpp"
#include "runtime/process/interpreter.hpp"
#include "transport/host.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

std::error_code writeAtomically(const fs::path& target, const std::string& text) {
  const fs::path folder = target.parent_path();
  const fs::path partial = folder / cat(".partial-", std::hex, randomNumber());
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    return error;
  }
  std::ofstream file(partial);
  file << text << '\n';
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

std::string saveTraceFile(const std::string& folder, const TraceFile& trace) {
  const fs::path path = fs::path(folder) / trace.name;
  if (const std::error_code error = writeAtomically(path, trace.json)) {
    throw std::system_error(error, "checked_nccl: cannot write " + printable(path.string()));
  }
  return path.string();
}

void Reporter::write(const std::string& name, const std::string& text, const char* what) {
  const std::error_code error = writeAtomically(fs::path(folder_) / name, text);
  if (error && !std::exchange(complained_, true)) {
    printLine(cat("checked_nccl: warning: cannot write the ", what,
                  " to CHECKED_NCCL_REPORT_DIR=", printable(folder_), ": ", error.message()));
  }
}

Reporter::Record& Reporter::record(const ReportPtr& report) {
  const auto [found, fresh] = records_.try_emplace(report->id, Record{report});
  if (fresh && !folder_.empty()) {
    // Every rank writes the same bytes under the same name, so a shared folder ends with one file.
    const std::string name = cat("report-", std::hex, report->id, ".json");
    if (std::error_code ignored; !fs::exists(fs::path(folder_) / name, ignored)) {
      write(name, report->json, "report");
    }
  }
  writeTrace();
  return found->second;
}

void Reporter::writeTrace() {
  if (const std::optional<TraceFile> trace = std::exchange(trace_, std::nullopt)) {
    write(trace->name, trace->json, "trace");
  }
}

void Reporter::attach(TraceFile trace) {
  const std::scoped_lock lock(mutex_);
  trace_ = std::move(trace);
}

void Reporter::save(TraceFile trace) {
  const std::scoped_lock lock(mutex_);
  trace_ = std::move(trace);
  writeTrace();
}

void Reporter::save(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  record(report);
}

void Reporter::Record::printOnce() {
  if (!std::exchange(printed, true)) {
    printLine(report->text);
  }
}

void Reporter::print(const ReportPtr& report) {
  const std::scoped_lock lock(mutex_);
  record(report).printOnce();
}

bool Reporter::printAll() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, entry] : records_) {
    entry.printOnce();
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
