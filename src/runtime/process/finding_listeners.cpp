#include "runtime/process/finding_listeners.hpp"

#include "os/os.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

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
