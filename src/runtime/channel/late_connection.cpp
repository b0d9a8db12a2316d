#include "runtime/channel/late_connection.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {

void LateConnection::prepare(Steps steps) {
  const Lock lock(sequencer_.monitor());
  steps_ = std::move(steps);
  if (sequencer_.lane() != nullptr && sequencer_.lane()->connectRequested()) {
    start();
  }
}

void LateConnection::start() {
  if (!steps_.connect) {
    return;
  }
  stage_ = Stage::Running;
  Enforcer::runUntilExit([this, owner = sequencer_.keepAlive(), steps = cancel()] {
    sequencer_.monitor().runInBackground([&](Lock& lock) {
      error_ = lock.without(steps.connect);
      stage_ = Stage::Over;
      sequencer_.notify();
    });
  });
}

bool LateConnection::possible() {
  const Peers& peers = sequencer_.monitor().node().peers();
  return sequencer_.sound() && std::ranges::none_of(sequencer_.lane()->spec().members,
                                                    [&](Rank rank) { return peers.gone(rank); });
}

void LateConnection::connect() {
  constexpr Time kGrace = std::chrono::seconds(3);  // A member can connect, and leave, first.
  sequencer_.monitor().run([&](Lock& lock) {
    sequencer_.raiseIfOver(lock);
    sequencer_.monitor().node().askToConnect(*sequencer_.lane());
    for (Time deadline = monotonicNow() + kForever; stage_ != Stage::Over;) {
      sequencer_.raiseIfOver(lock);
      deadline = possible() ? deadline : std::min(deadline, monotonicNow() + kGrace);
      if (monotonicNow() >= deadline) {
        throw std::runtime_error(
            "checked_nccl: NCCL cannot connect, since a rank left this group before any had used a "
            "GPU in it. Call torch.cuda.set_device before init_process_group.");
      }
      sequencer_.sleep(lock, kTick);
      if (const auto interrupt = lock.without([] { interpreter().checkInterrupt(); })) {
        std::rethrow_exception(interrupt);
      }
    }
    if (error_) {
      std::rethrow_exception(error_);
    }
  });
}

void LateConnection::beforeLeaving(Lock& lock) {
  if ((stage_ != Stage::Running && !steps_.connect) || !possible()) {
    return;
  }
  bool wanted = false;
  lock.unlocked([&, usesGpu = steps_.usesGpu] { wanted = usesGpu && usesGpu(); });
  if (wanted || stage_ == Stage::Running) {
    // This rank does not need it, so an error is of no concern.
    std::ignore = lock.without([&] { connect(); });
  } else {
    Steps unused = cancel();
    lock.unlocked([&] { unused = {}; });
  }
}

}  // namespace checked_nccl
