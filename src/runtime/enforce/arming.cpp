#include "runtime/enforce/arming.hpp"

namespace checked_nccl {

std::shared_ptr<Tripwire> Arming::tell(std::int64_t thread, const Report& report) {
  told_.emplace(report.id, thread);
  const auto armed = armed_.extract(thread);
  std::shared_ptr<Tripwire> wire = armed                                     ? armed.mapped()
                                   : arming_ && arming_->thread.id == thread ? arming_
                                                                             : nullptr;
  if (wire) {
    wire->wanted = false;
  }
  return wire;
}

/// The calls of a backward pass are launched by a thread that is not the program's. They are for
/// the thread that launched last among those that are, or else for the main one.
bool Arming::isOwner(const ProgramThread& thread, const Hazard& hazard) const {
  const auto standing = [&](const ProgramThread& each) {
    const auto found = launches_.find(each.id);
    return std::pair(found != launches_.end() ? found->second : 0, each.main);
  };
  return standing(thread).first >= std::max<std::uint64_t>(hazard.firstLaunch, 1) ||
         std::ranges::max(*threads_, {}, standing).id == thread.id;
}

void Arming::watch(Monitor& monitor, std::vector<Hazard> hazards, const std::weak_ptr<void>& owner,
                   const Raise& raise) {
  if (looking_) {
    return;
  }
  if (hazards.empty()) {
    threads_.reset();
    waits_.clear();
    return;
  }
  looking_ = true;
  std::set<std::int64_t> callers;
  for (const auto& [thread, launch] : launches_) {
    callers.insert(thread);
  }
  Threads::run(Task::Python, [this, &monitor, alive = owner.lock(), hazards = std::move(hazards),
                              callers = std::move(callers), raise] {
    std::vector<ProgramThread> threads = interpreter().armableThreads(callers);
    monitor.runInBackground([&](Lock& lock) {
      threads_ = std::move(threads);
      arm(lock, hazards, raise);
      looking_ = false;
    });
  });
}

void Arming::arm(Lock& lock, const std::vector<Hazard>& hazards, const Raise& raise) {
  constexpr int kLooks = 3;  // A thread that only launches kernels is in CUDA at times, too.
  const auto before = std::exchange(waits_, {});
  std::erase_if(armed_, [&](const auto& wire) {
    return std::ranges::count(*threads_, wire.first, &ProgramThread::id) == 0;
  });
  for (const ProgramThread& thread : *threads_) {
    if (thread.waitsForGpu) {
      waits_[thread.id] = before.contains(thread.id) ? before.at(thread.id) + 1 : 1;
    }
  }
  for (const ProgramThread& thread : *threads_) {
    const auto due = std::ranges::find_if(hazards, [&](const Hazard& hazard) {
      return !isTold(thread.id, *hazard.report) &&
             ((thread.waitsForGpu && waits_.at(thread.id) >= kLooks) ||
              (hazard.overdue && (thread.waitsForGpu || isOwner(thread, hazard))));
    });
    if (due == hazards.end() || armed_.contains(thread.id)) {
      continue;
    }
    const auto wire = std::make_shared<Tripwire>();
    wire->thread = thread;
    wire->raise = [raise, report = due->report] { return raise(report); };
    arming_ = wire;
    lock.unlocked([&] { interpreter().update(wire); });
    if (std::exchange(arming_, nullptr)->wanted) {
      armed_[thread.id] = wire;
    }
  }
}

std::optional<bool> Arming::isSafe(const Hazard& hazard, bool delivered) const {
  if (!threads_) {
    return std::nullopt;
  }
  return (delivered || anyArmed()) && std::ranges::all_of(*threads_, [&](const auto& thread) {
           return isTold(thread.id, *hazard.report) || armed_.contains(thread.id) ||
                  !(thread.waitsForGpu || isOwner(thread, hazard));
         });
}

bool Arming::anyBlocked() const {
  return std::ranges::any_of(armed_, [&](auto& wire) { return waits_.contains(wire.first); });
}

}  // namespace checked_nccl
