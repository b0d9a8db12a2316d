#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "core/report/report.hpp"

namespace checked_nccl {

struct TraceFile {
  std::string name;
  std::string json;
};

/// Returns the file's path. Throws std::system_error if it cannot be written.
std::string saveTraceFile(const std::string& folder, const TraceFile& trace);

/// Gets reports to the user: into the report folder, and onto stderr where no exception will.
/// Thread-safe.
class Reporter {
 public:
  explicit Reporter(std::string folder) : folder_(std::move(folder)) {}

  /// Writes the report's file, once. A failure to do so is printed, never thrown.
  void save(const ReportPtr& report);
  void save(TraceFile trace);

  /// Has a trace written with the next report, before the program can get that.
  void attach(TraceFile trace);

  /// Prints the report, once.
  void print(const ReportPtr& report);

  /// Prints every saved report that has not been. Returns whether there are any at all.
  bool printAll();

  void markDelivered(const ReportPtr& report);

  /// Whether the program has been given this report as an exception.
  bool delivered(const ReportPtr& report);

 private:
  struct Record {
    void printOnce();

    ReportPtr report;
    bool printed = false;
    bool delivered = false;
  };

  Record& record(const ReportPtr& report);
  void write(const std::string& name, const std::string& text, const char* what);
  void writeTrace();

  const std::string folder_;
  std::mutex mutex_;
  std::map<std::uint64_t, Record> records_;
  std::optional<TraceFile> trace_;
  bool complained_ = false;
};

}  // namespace checked_nccl
