#include "runtime/monitor/reporter.hpp"

#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"
#include "os/os.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

namespace fs = std::filesystem;

constexpr Time kOutputTimeout = std::chrono::seconds(10);

using Listener = std::function<void(const Report&)>;

constexpr Time kListenerTimeout = std::chrono::seconds(5);

/// A forked child keeps its parent's.
struct Listeners {
  std::mutex mutex;
  std::vector<Listener> all;
};

Listeners& listeners() {
  static auto* const kept = new Listeners;
  return *kept;
}

thread_local bool runsListener = false;

void tell(const Listener& listener, const ReportPtr& report,
          const std::function<void(Finding)>& complain) {
  const auto done = std::make_shared<std::atomic<bool>>(false);
  SerialQueue own(Task::Python);
  own.run(
      [listener, report, done, complain] {
        runsListener = true;
        try {
          listener(*report);
        } catch (const std::exception& error) {
          std::istringstream lines(error.what());
          Finding finding = warning("callback_raised"_finding,
                                    cat("an on_finding callback raised ", firstLine(error.what())));
          lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
          for (std::string line; std::getline(lines, line);) {
            finding.outcome += printable(line) + "\n  ";
          }
          complain(std::move(finding));
        }
        runsListener = false;
        *done = true;
      },
      kListenerTimeout);
  own.await();
  if (!*done) {
    // If it keeps the interpreter to itself, the report can never be raised.
    const bool hogs = interpreter().sampleThreads().value_or(ThreadSample{}).holdsGil;
    Finding finding =
        warning("callback_slow"_finding, cat("an on_finding callback has not returned after ",
                                             seconds(kListenerTimeout), ", and is not waited for"));
    finding.outcome = hogs ? report->text : "";
    complain(std::move(finding));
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

void Reporter::write(std::string name, Text text, ReportPtr report) {
  if (folder_.empty()) {
    return;
  }
  auto task = [self = shared_from_this(), name = std::move(name), text = std::move(text),
               report = std::move(report)] {
    const fs::path path = fs::path(self->folder_) / name;
    // Every rank writes the same report under the same name, so a shared folder ends with one file.
    std::error_code error;
    if (!report || report->severity == Severity::Notice || !fs::exists(path, error)) {
      try {
        error = writeAtomically(path, text());
      } catch (const std::bad_alloc&) {
        error = std::make_error_code(std::errc::not_enough_memory);
      }
    }
    const bool lost = error && report && report->isError();
    if (lost) {
      breakSeals(self->folder_);
    }
    if (error && (!report || report->code != "unwritable")) {
      Finding finding =
          warning("unwritable"_finding,
                  cat("cannot write the ",
                      !report                                ? "trace"
                      : report->severity == Severity::Notice ? "notice"
                                                             : "report",
                      " to CHECKED_NCCL_REPORT_DIR=", self->folder_, ": ", error.message(),
                      lost ? cat(". The error was: ", firstLine(report->text)) : ""));
      self->announce(std::move(finding));
    }
  };
  files_.run(std::move(task), kOutputTimeout);
}

ReportPtr Reporter::render(Finding finding) const {
  finding.sinceEpoch = sinceEpoch();
  return checked_nccl::render(finding,
                              finding.key != 0 ? hashOf(job_.load(), finding.key) : randomNumber());
}

void Reporter::note(const ReportPtr& report, bool prints) {
  const std::scoped_lock lock(mutex_);
  report->key != 0 && knows(*report) ? countRepeat(*report) : record(report, prints);
}

bool Reporter::knows(const Report& report) const {
  const std::scoped_lock lock(mutex_);
  return records_.contains(report.id);
}

void Reporter::countRepeat(const Report& report) {
  const std::scoped_lock lock(mutex_);
  ++repeats_[report.id];
}

std::string Reporter::fileFor(const Report& report) {
  constexpr std::size_t kMostFiles = 256;  // A program can go on after some reports.
  const bool isNotice = report.severity == Severity::Notice;
  const std::string stem = cat("notice-", hex(job_), "-");
  if (isNotice && report.key == 0) {  // It replaces the one before.
    return cat(stem,
               report.kind != Kind::Stall ? report.code
               : stalled_                 ? "latest"
                                          : "first",
               ".json");
  }
  const std::size_t count = ++counts_[report.severity];
  if (count == kMostFiles + 1 && !folder_.empty()) {
    announce(notice("too_many_files"_finding,
                    cat(kMostFiles, " ", name(report.severity),
                        "s of this job are in the report folder, and no more will be written")));
  }
  if (count <= kMostFiles && !isNotice) {
    saved_.push_back(report.id);
  }
  return count > kMostFiles ? "" : cat(isNotice ? stem : "report-", hex(report.id), ".json");
}

void Reporter::record(const ReportPtr& report, bool prints) {
  const std::scoped_lock lock(mutex_);
  const bool isNotice = report->severity == Severity::Notice;
  Record once{report};
  const bool fresh = !records_.contains(report->id);
  Record& own =
      isNotice && report->key == 0 ? once : records_.try_emplace(report->id, once).first->second;
  if (prints && !std::exchange(own.printed, true)) {
    lines_.run(
        [report, fresh] { Log::current().load()->show(report->text, report->isError(), fresh); },
        kOutputTimeout);
  }
  if (!fresh) {
    return;
  }
  if (std::string file = fileFor(*report); !file.empty()) {
    write(
        std::move(file),
        [report, isNotice, job = job_.load()] {
          return isNotice ? withJob(*report, job) : report->json;
        },
        report);
  }
  tellListeners(listeners_, files_, report, prints, [self = shared_from_this()](Finding finding) {
    self->announce(std::move(finding));
  });
}

void Reporter::tellLauncher(const std::string& file, const ReportPtr& error) {
  static std::atomic<bool> isOurs = false;
  if (file.empty()) {
    return;
  }
  const auto task = [file, error, now = sinceEpoch()] {
    std::error_code ignored;
    if (error && !fs::exists(file, ignored)) {
      isOurs = !writeAtomically(file, asLauncherError(*error, now));
    } else if (!error && isOurs.exchange(false)) {
      fs::remove(file, ignored);
    }
  };
  files_.run(task, kOutputTimeout);
}

bool Reporter::printAll() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, entry] : records_) {
    print(entry.report);
  }
  return !saved_.empty();
}

std::vector<std::uint64_t> Reporter::saved() const {
  const std::scoped_lock lock(mutex_);
  return saved_;
}

Repeats Reporter::repeats() const {
  const std::scoped_lock lock(mutex_);
  return repeats_;
}

void Reporter::await() const {
  if (!insideListener()) {
    listeners_.await();
  }
  // A failure of either is one more to print.
  files_.await();
  lines_.await();
}

void addFindingListener(Listener listener) {
  const std::scoped_lock lock(listeners().mutex);
  listeners().all.push_back(std::move(listener));
}

void tellListeners(SerialQueue& queue, const SerialQueue& files, const ReportPtr& report,
                   bool shown, const std::function<void(Finding)>& complain) {
  std::unique_lock lock(listeners().mutex);
  const std::vector<Listener> all =
      report->code.starts_with("callback_") ? std::vector<Listener>{} : listeners().all;
  lock.unlock();
  queue.run(
      [all, files, report, shown, complain] {
        Log::current().load()->keep(report->text, report->isError(), shown);
        for (const Listener& listener : all) {
          files.await();
          tell(listener, report, complain);
        }
      },
      (kListenerTimeout + std::chrono::seconds(1)) * (std::ssize(all) + 1));
}

bool insideListener() { return runsListener; }

}  // namespace checked_nccl
