#include "runtime/monitor/reporter.hpp"

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/base/text.hpp"
#include "transport/host.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

constexpr Time kOutputPatience = std::chrono::seconds(10);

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

/// Whoever watches the folder keeps a seal in it. Taking its permissions away needs no space.
void breakSeals(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (std::error_code ignored;
        entry->path().filename().string().starts_with(".seal-") && !entry->is_symlink(ignored)) {
      fs::permissions(entry->path(), fs::perms::none, ignored);
    }
  }
}

}  // namespace

std::string saveTraceFile(const std::string& folder, const TraceFile& trace) {
  const fs::path path = fs::path(folder) / trace.name;
  if (const std::error_code error = writeAtomically(path, trace.json)) {
    throw std::system_error(error, "checked_nccl: cannot write " + printable(path.string()));
  }
  return path.string();
}

void Reporter::write(std::string name, std::string text, ReportPtr report) {
  if (folder_.empty()) {
    return;
  }
  auto task = [folder = folder_, name = std::move(name), text = std::move(text),
               report = std::move(report), complained = complained_] {
    // Every rank writes the same report under the same name, so a shared folder ends with one file.
    std::error_code error;
    if (!report || !fs::exists(fs::path(folder) / name, error)) {
      error = writeAtomically(fs::path(folder) / name, text);
    }
    const bool lost = error && report && !report->warning;
    if (lost) {
      breakSeals(folder);
    }
    if (error && (!std::exchange(*complained, true) || lost)) {
      printLine(cat("checked_nccl: warning: cannot write the ", report ? "report" : "trace",
                    " to CHECKED_NCCL_REPORT_DIR=", printable(folder), ": ", error.message(),
                    lost ? cat(". The error was: ", firstLine(report->text)) : ""));
    }
  };
  files_.run(std::move(task), kOutputPatience);
}

Reporter::Record& Reporter::record(const ReportPtr& report) {
  const auto [found, fresh] = records_.try_emplace(report->id, Record{report});
  if (fresh) {
    saved_.push_back(report->id);
    write(cat("report-", std::hex, report->id, ".json"), report->json, report);
  }
  return found->second;
}

void Reporter::print(std::string line) {
  lines_.run([line = std::move(line)] { printLine(line); }, kOutputPatience);
}

void Reporter::print(const ReportPtr& report) {
  if (!std::exchange(record(report).printed, true)) {
    print(report->text);
  }
}

bool Reporter::printAll() {
  for (const auto& [id, entry] : records_) {
    print(entry.report);
  }
  return !records_.empty();
}

void Reporter::await() const {
  files_.await();
  lines_.await();
}

}  // namespace checked_nccl
