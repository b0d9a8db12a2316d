#include "runtime/monitor/reporter.hpp"

#include <utility>

#include "core/base/text.hpp"
#include "os/output.hpp"
#include "runtime/monitor/report_folder.hpp"
#include "runtime/process/finding_listeners.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

constexpr Time kOutputPatience = std::chrono::seconds(10);

}  // namespace

std::string saveTraceFile(const std::string& folder, const TraceFile& trace) {
  const fs::path path = fs::path(folder) / trace.name;
  if (const std::error_code error = writeAtomically(path, trace.json)) {
    throw std::system_error(error, "checked_nccl: cannot write " + printable(path.string()));
  }
  return path.string();
}

void Reporter::write(std::string name, Text text, ReportPtr report) {
  if (folder_.empty()) {
    return;
  }
  auto task = [folder = folder_, name = std::move(name), text = std::move(text),
               report = std::move(report), complained = complained_] {
    // Every rank writes the same report under the same name, so a shared folder ends with one file.
    std::error_code error;
    if (!report || !fs::exists(fs::path(folder) / name, error)) {
      try {
        error = writeAtomically(fs::path(folder) / name, text());
      } catch (const std::bad_alloc&) {
        error = std::make_error_code(std::errc::not_enough_memory);
      }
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
    // A program can go on after some reports, and get another at every step.
    constexpr std::size_t kMostFiles = 256;
    const std::size_t count = ++(report->warning ? warnings_ : errors_);
    if (count <= kMostFiles) {
      saved_.push_back(report->id);
      write(cat("report-", hex(report->id), ".json"), [report] { return report->json; }, report);
    } else if (count == kMostFiles + 1 && !folder_.empty()) {
      print(cat("checked_nccl: warning: ", kMostFiles, report->warning ? " warnings" : " errors",
                " of this job are in the report folder, and no more will be written"));
    }
    tellListeners(listeners_, files_, report);
  }
  return found->second;
}

void Reporter::print(std::string line) {
  lines_.run([line = std::move(line)] { say(line); }, kOutputPatience);
}

void Reporter::print(const ReportPtr& report) {
  if (!std::exchange(record(report).printed, true)) {
    lines_.run([report] { Log::current().load()->show(report->text, !report->warning); },
               kOutputPatience);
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
  if (!insideListener()) {
    listeners_.await();
  }
}

}  // namespace checked_nccl
