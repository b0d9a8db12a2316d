#pragma once

#include <map>
#include <mutex>
#include <string>

#include "core/report.hpp"

namespace checked_nccl {

/// Gets reports to the user: into the report folder, and onto stderr where no exception will.
/// Thread-safe.
class Reporter {
 public:
  explicit Reporter(std::string folder) : folder_(std::move(folder)) {}

  /// Writes the report's file, once. A failure to do so is printed, never thrown.
  void save(const ReportPtr& report);

  /// Prints the report, once.
  void print(const ReportPtr& report);

  /// Prints every saved report that has not been. Returns whether there are any at all.
  bool printAll();

  void markDelivered(const ReportPtr& report);

  /// Whether the program has been given this report as an exception.
  bool delivered(const ReportPtr& report);

 private:
  struct Record {
    ReportPtr report;
    bool printed = false;
    bool delivered = false;
  };

  Record& record(const ReportPtr& report);

  const std::string folder_;
  std::mutex mutex_;
  std::map<std::uint64_t, Record> records_;
};

}  // namespace checked_nccl
