#include "runtime/channel/sampling.hpp"

#include <boost/scope/defer.hpp>

#include "core/base/hash.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {

Seq Sampling::calls() {
  return sequencer_.monitor().run(
      [&](Lock&) { return sequencer_.sound() ? sequencer_.lane()->collectives().next() : 0; });
}

std::uint64_t Sampling::countModel(const std::string& description) {
  return sequencer_.monitor().run([&](Lock&) { return ++models_[hashOf(description)]; });
}

bool Sampling::wanted(Id series) {
  return sequencer_.monitor().run(
      [&](Lock&) { return sequencer_.sound() && sequencer_.lane()->replicas().wanted(series); });
}

void Sampling::submit(Id series, PendingSamplePtr sample) {
  sequencer_.monitor().run([&](Lock& lock) {
    if (sequencer_.sound()) {
      pending_.emplace_back(series, std::move(sample));
      collect(lock);
    }
  });
}

void Sampling::collect() {
  if (anyPending_) {
    sequencer_.monitor().run([&](Lock& lock) { collect(lock); });
  }
}

void Sampling::collect(Lock& lock) {
  if (std::exchange(collecting_, true)) {
    return;
  }
  while (!pending_.empty()) {
    const Id series = pending_.front().first;
    PendingSamplePtr pending = std::move(pending_.front().second);
    const bool wanted = sequencer_.sound();
    const bool given = pending != nullptr;
    SamplePtr sample;  // It stays null after an error, and then ends the series.
    std::ignore = lock.without([&] {
      PendingSamplePtr own = std::move(pending);
      const auto state = own && wanted ? own->poll() : GpuProgress::State::Failed;
      sample = state == GpuProgress::State::Done ? own->finish() : nullptr;
      pending = state == GpuProgress::State::Pending ? std::move(own) : nullptr;
    });
    if (pending) {
      pending_.front().second = std::move(pending);
      break;
    }
    pending_.pop_front();
    if (sequencer_.sound() && given && !sample) {
      sequencer_.lane()->noteGap(Gap::off(Check::Replicas, "sample_lost"_finding,
                                          "a sample did not come back from its device"));
    }
    if (sequencer_.sound()) {
      sequencer_.monitor().node().submitSample(*sequencer_.lane(), series, std::move(sample),
                                               monotonicNow());
    }
  }
  anyPending_ = !pending_.empty();
  collecting_ = false;
}

/// A rank that has left out this step has no sample of it, and says so only with its next.
void Sampling::awaitSettled(Lock& lock, std::optional<Id> series) {
  constexpr Time kGpuPoll = std::chrono::milliseconds(1);
  const Time start = monotonicNow();
  while (collect(lock), sequencer_.monitor().dispatch(), sequencer_.sound()) {
    ReplicaChecker& replicas = sequencer_.lane()->replicas();
    if (!series && pending_.empty()) {
      replicas.endAll(monotonicNow());
    }
    const Time limit = kSampleWait + (replicas.disputed() ? 3 * kInquirySilence : Time{});
    if ((pending_.empty() && !replicas.unsettled(series)) || monotonicNow() >= start + limit) {
      return;
    }
    sequencer_.sleep(lock, pending_.empty() ? kTick : kGpuPoll);
  }
}

void Sampling::await(Id series) {
  sequencer_.monitor().run([&](Lock& lock) {
    awaitSettled(lock, series);
    if (sequencer_.failure()) {
      sequencer_.raiseIfOver(lock);
    }
  });
}

void Sampling::request(CallPtr call, Sample sample) {
  Monitor& monitor = sequencer_.monitor();
  monitor.run([&](Lock& lock) {
    const std::optional<CallId> id = sequencer_.post(lock, std::move(call), std::nullopt);
    if (!id) {
      return;
    }
    sequencer_.hold(lock, *id, Hold::UntilAgreed);
    std::optional<ReportPtr>& answer = awaited_[id->number];
    const boost::scope::defer_guard forget([&] { awaited_.erase(id->number); });
    sample.mark.moment = {id->number};
    {
      const Sequencer::Turn turn(sequencer_, *id);
      monitor.node().submitSample(*sequencer_.lane(), kRequests,
                                  std::make_shared<const Sample>(std::move(sample)),
                                  monotonicNow());
    }
    sequencer_.await(lock, *id, kForever, false, [&] { return answer || !sequencer_.sound(); });
    answer ? sequencer_.raise(lock, *answer) : sequencer_.raiseIfOver(lock);
  });
}

void Sampling::handle(const Event& event) {
  if (event.type == Event::Type::Compared) {
    sequencer_.finish(event.call);
    if (awaited_.contains(event.call.number)) {
      awaited_[event.call.number] = event.report;
    }
  }
}

void Sampling::beforeLeaving(Lock& lock, bool inError) {
  if (!inError) {
    awaitSettled(lock, std::nullopt);
  }
  if (Lane* lane = sequencer_.lane()) {
    lane->replicas().endAll(monotonicNow());
    if (!inError && !lane->failed()) {  // Else the others are to wait for the report.
      lane->replicas().close();
    }
  }
  if (!collecting_ && !pending_.empty()) {
    std::optional unused(std::exchange(pending_, {}));
    lock.unlocked([&] { unused.reset(); });
  }
}

}  // namespace checked_nccl
