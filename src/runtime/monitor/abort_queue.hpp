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
  void addDump(std::function<void()> dump) { dumps_.run(std::move(dump), std::chrono::seconds(5)); }

  bool empty() const { return aborts_.empty(); }
  const Strand& dumps() const { return dumps_; }

  /// The first error whose work still blocks the GPU, because its abort is waiting here.
  const ReportPtr& cause() const { return cause_; }

  /// Even an abort that is never due is kept, since the last to let go of a backend would abort it.
  void start(Time delay) {
    cause_.reset();
    for (std::function<void()>& abort : std::exchange(aborts_, {})) {
      Workers::instance().runAfter(delay, std::move(abort));
    }
  }

 private:
  std::vector<std::function<void()>> aborts_;
  ReportPtr cause_;
  Strand dumps_;
};

}  // namespace checked_nccl
