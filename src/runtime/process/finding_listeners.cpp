#include "runtime/process/finding_listeners.hpp"

#include "os/output.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

using Listener = std::function<void(const Report&)>;

constexpr Time kListenerPatience = std::chrono::seconds(5);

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

void tell(const Listener& listener, const ReportPtr& report) {
  const auto done = std::make_shared<std::atomic<bool>>(false);
  Strand own(Task::Python);
  own.run(
      [listener, report, done] {
        runsListener = true;
        try {
          listener(*report);
        } catch (const std::exception& error) {
          say(cat("checked_nccl: warning: an on_finding callback raised ",
                  printable(error.what())));
        }
        runsListener = false;
        *done = true;
      },
      kListenerPatience);
  own.await();
  if (!*done) {
    // If it keeps the interpreter to itself, the report can never be raised.
    const bool hogs = interpreter().sampleThreads().value_or(ThreadSample{}).holdsGil;
    say(cat("checked_nccl: warning: an on_finding callback has not returned after ",
            seconds(kListenerPatience), ", and is not waited for",
            hogs ? "\n" + report->text : ""));
  }
}

}  // namespace

void addFindingListener(Listener listener) {
  const std::scoped_lock lock(listeners().mutex);
  listeners().all.push_back(std::move(listener));
}

void tellListeners(Strand& strand, const Strand& files, const ReportPtr& report) {
  std::unique_lock lock(listeners().mutex);
  const std::vector<Listener> all = listeners().all;
  lock.unlock();
  strand.run(
      [all, files, report] {
        Log::current().load()->keep(report->text, !report->warning);
        for (const Listener& listener : all) {
          files.await();
          tell(listener, report);
        }
      },
      (kListenerPatience + std::chrono::seconds(2)) * (std::ssize(all) + 1));
}

bool insideListener() { return runsListener; }

}  // namespace checked_nccl
