#pragma once

#include <map>
#include <string>

#include "core/report/report.hpp"
#include "runtime/process/strand.hpp"

namespace checked_nccl {

struct TraceFile {
  std::string name;
  std::string json;
};

/// Returns the file's path. Throws std::system_error if it cannot be written.
std::string saveTraceFile(const std::string& folder, const TraceFile& trace);

/// Gets text to the user: into the log and the report folder, and to listeners. Each can stall, so
/// workers do the writing. Guarded by the job's lock, except for `await`.
class Reporter {
 public:
  /// Makes a file's text, on the thread that writes it.
  using Text = std::function<std::string()>;

  explicit Reporter(std::string folder) : folder_(std::move(folder)) {}

  void print(std::string line);

  /// Prints a report, once.
  void print(const ReportPtr& report);

  /// Prints every saved report that has not been. Returns whether there are any at all.
  bool printAll();

  /// Writes a file, if there is a report folder. A failure to do so is printed, never thrown.
  void save(const ReportPtr& report) { record(report); }
  void save(std::string name, Text text) { write(std::move(name), std::move(text), nullptr); }

  /// The ids of the saved reports, oldest first.
  const std::vector<std::uint64_t>& saved() const { return saved_; }

  /// Whether some text is not out yet, and is still worth waiting for.
  bool pending() const { return files_.pending() || lines_.pending() || listeners_.pending(); }
  void await() const;

 private:
  struct Record {
    ReportPtr report;
    bool printed = false;
  };

  Record& record(const ReportPtr& report);
  /// `report` is null for any other file.
  void write(std::string name, Text text, ReportPtr report);

  const std::string folder_;
  std::map<std::uint64_t, Record> records_;
  std::vector<std::uint64_t> saved_;
  std::size_t warnings_ = 0;
  std::size_t errors_ = 0;
  Strand lines_{Task::Output};
  Strand files_{Task::Output};
  Strand listeners_{Task::Python};
  const std::shared_ptr<bool> complained_ = std::make_shared<bool>();  ///< Used on `files_` only.
};

}  // namespace checked_nccl
