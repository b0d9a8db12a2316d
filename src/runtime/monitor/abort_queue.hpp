#pragma once

#include <vector>

#include "core/report/report.hpp"
#include "runtime/process/strand.hpp"

namespace checked_nccl {

/// The aborts of inner backends that are waiting for the peers, and the dumps that must go first.
class AbortQueue {
 public:
  /// `cause` is null if the lane is being left without having failed.
  void addAbort(std::function<void()> abort, const ReportPtr& cause) {
    aborts_.push_back(std::move(abort));
    cause_ = cause_ ? cause_ : cause;
  }
  using Dump = std::function<void(bool stacks)>;

  /// A worker writes it without stacks, so that it does not enter the interpreter.
  void addDump(Dump dump) {
    dumps_.run([dump] { dump(false); }, kDumpPatience);
    lackingStacks_.push_back(std::move(dump));
  }
  /// For the program's thread to run, or to drop, without the lock.
  std::vector<Dump> takeDumpsLackingStacks() { return std::exchange(lackingStacks_, {}); }
  /// Only once the process is to end by `_exit`, which leaves the interpreter whole.
  void dumpStacksOnWorker() {
    for (Dump& dump : takeDumpsLackingStacks()) {
      dumps_.run([dump = std::move(dump)] { dump(true); }, kDumpPatience);
    }
  }

  bool empty() const { return aborts_.empty(); }
  const Strand& dumps() const { return dumps_; }

  /// The first error whose work still blocks the GPU, because its abort is waiting here.
  const ReportPtr& cause() const { return cause_; }

  /// Even an abort that is never due is kept, since the last to let go of a backend would abort it.
  void start(Time delay) {
    cause_.reset();
    for (std::function<void()>& abort : std::exchange(aborts_, {})) {
      if (delay > kForever / 2) {
        std::ignore = new std::function<void()>(std::move(abort));
        continue;
      }
      Threads::run(Task::Gpu, [delay, abort = std::move(abort)] {
        sleepFor(delay);
        abort();
      });
    }
  }

 private:
  static constexpr Time kDumpPatience = std::chrono::seconds(5);

  std::vector<std::function<void()>> aborts_;
  std::vector<Dump> lackingStacks_;
  ReportPtr cause_;
  Strand dumps_{Task::Gpu};
};

}  // namespace checked_nccl
