#pragma once

#include <map>
#include <set>

#include "runtime/monitor/monitor.hpp"

namespace checked_nccl {

/// Keeps the program's threads from reading what an abort leaves. A thread that has not been given
/// the report is armed, so that it raises before it runs any more of the program: at once if it
/// waits for its GPU, and else when time is up, since it may yet come to a call.
///
/// Guarded by the job's lock.
class Arming {
 public:
  /// Failed work on this rank's GPU.
  struct Hazard {
    ReportPtr report;
    std::uint64_t firstLaunch = 0;  ///< The threads that have launched since then expect results.
    bool overdue = false;
  };
  using Raise = std::function<std::exception_ptr(const ReportPtr&)>;

  [[gnu::hot]] void noteLaunch(std::uint64_t launch) {
    if (const std::int64_t own = threadId(); latest_ == nullptr || latest_->first != own) {
      latest_ = &*launches_.try_emplace(own).first;
    }
    latest_->second = launch;
  }

  /// The thread has the report, or has no need of it. Returns its tripwire, which is then to be
  /// removed.
  std::shared_ptr<Tripwire> tell(std::int64_t thread, const Report& report);
  bool isTold(std::int64_t thread, const Report& report) const {
    return told_.contains({report.id, thread});
  }

  /// Has a worker look at the threads, and arm those that are due. That needs the interpreter, and
  /// so may never end. `owner` keeps this alive.
  void watch(Monitor& monitor, std::vector<Hazard> hazards, const std::weak_ptr<void>& owner,
             const Raise& raise);

  /// Whether no thread can read that work's results unawares. Nothing until there has been a look.
  /// Where threads cannot be armed, that is so once the report is `delivered`.
  std::optional<bool> isSafe(const Hazard& hazard, bool delivered) const;
  bool isArmed(std::int64_t thread) const { return armed_.contains(thread); }
  /// Whether an armed thread has yet to raise; and whether one still waits for the GPU.
  bool anyArmed() const { return !armed_.empty(); }
  bool anyBlocked() const;

 private:
  bool isOwner(const ProgramThread& thread, const Hazard& hazard) const;
  void arm(Lock& lock, const std::vector<Hazard>& hazards, const Raise& raise);

  std::map<std::int64_t, std::uint64_t> launches_;  ///< The last of each thread.
  std::pair<const std::int64_t, std::uint64_t>* latest_ = nullptr;
  std::set<std::pair<std::uint64_t, std::int64_t>> told_;  ///< Reports and threads.
  std::map<std::int64_t, std::shared_ptr<Tripwire>> armed_;
  std::shared_ptr<Tripwire> arming_;  ///< On its way to its thread.
  std::optional<std::vector<ProgramThread>> threads_;
  std::map<std::int64_t, int> waits_;  ///< In how many looks in a row each waited for the GPU.
  bool looking_ = false;
};

}  // namespace checked_nccl
