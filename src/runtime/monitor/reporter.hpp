#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/report/report.hpp"
#include "core/report/trace.hpp"
#include "os/threads.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

// The files of a report folder. Each of these can block.

std::error_code writeAtomically(const std::filesystem::path& target, const std::string& text);

/// Whoever watches the folder keeps a seal in it. Taking its permissions away needs no space.
void breakSeals(const std::filesystem::path& folder);

/// Removes what stalls and signals have left of all but the latest jobs. Reports stay, and so do
/// the traces that belong to one or that were asked for.
void pruneEvidence(const std::filesystem::path& folder);

struct TraceFile {
  std::string name;
  std::string json;
};

/// Returns the file's path. Throws std::system_error if it cannot be written.
std::string saveTraceFile(const std::string& folder, const TraceFile& trace);

/// Gets reports to the user, each once: into the log and the report folder, and to listeners. Any
/// of these can stall, so workers do the writing. Thread-safe.
class Reporter : public std::enable_shared_from_this<Reporter> {
 public:
  /// Makes a file's text, on the thread that writes it.
  using Text = std::function<std::string()>;

  /// Must be owned by a shared pointer.
  explicit Reporter(std::string folder) : folder_(std::move(folder)) {}

  void nameJob(std::uint64_t job) { job_ = job; }
  /// Adds the time and the id, which is the same on every rank for findings of one key.
  ReportPtr render(Finding finding) const;
  /// For a finding about this process that the job's `Announcer` cannot take.
  void announce(Finding finding) { note(render(std::move(finding)), true); }

  /// The report has been found, or found again.
  void note(const ReportPtr& report, bool prints);
  bool knows(const Report& report) const;
  void countRepeat(const Report& report);
  /// These two do nothing that has been done. A failure to write a file is a finding itself.
  void save(const ReportPtr& report) { record(report, false); }
  void print(const ReportPtr& report) { record(report, true); }
  /// Prints every saved report that has not been. Returns whether there are any at all.
  bool printAll();
  void save(std::string name, Text text) { write(std::move(name), std::move(text), nullptr); }

  /// Leaves the error in the launcher's file, unless the program has written one of its own. With
  /// null it takes that back, since the program has gone on.
  void tellLauncher(const std::string& file, const ReportPtr& error);

  /// Some rank has printed a notice of a stall, so this one's is not the job's first.
  void noteStall() { stalled_ = true; }
  /// The ids of the saved errors and warnings, oldest first.
  std::vector<std::uint64_t> saved() const;
  Repeats repeats() const;

  /// Whether some text is not out yet, and is still worth waiting for.
  bool pending() const { return files_.pending() || lines_.pending() || listeners_.pending(); }
  void await() const;

 private:
  struct Record {
    ReportPtr report;
    bool printed = false;
  };

  void record(const ReportPtr& report, bool prints);
  /// Empty if it gets none.
  std::string fileFor(const Report& report);
  /// `report` is null for any other file.
  void write(std::string name, Text text, ReportPtr report);

  const std::string folder_;
  std::atomic<std::uint64_t> job_ = randomNumber();  ///< One that has not formed has no name.
  std::atomic<bool> stalled_ = false;
  SerialQueue lines_{Task::Output};
  SerialQueue files_{Task::Output};
  SerialQueue listeners_{Task::Python};

  mutable std::recursive_mutex mutex_;  ///< Guards the rest.
  std::map<std::uint64_t, Record> records_;
  std::vector<std::uint64_t> saved_;
  Repeats repeats_;
  std::map<Severity, std::size_t> counts_;
};

/// It is called on a worker, with each report that this process gets from now on.
void addFindingListener(std::function<void(const Report&)> listener);

/// Has `queue` pass the report to the log, and then to each listener in turn once `files` are
/// written. A listener that raises, or takes too long and is left to itself, is cause to
/// `complain`.
void tellListeners(SerialQueue& queue, const SerialQueue& files, const ReportPtr& report,
                   bool shown, const std::function<void(Finding)>& complain);

/// Whether the calling thread is running a listener, and so must not wait for them.
bool insideListener();

}  // namespace checked_nccl
