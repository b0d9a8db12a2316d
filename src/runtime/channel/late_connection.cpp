#include "runtime/channel/late_connection.hpp"

#include "core/base/timing.hpp"
#include "os/exit_handler.hpp"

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
  sequencer_.runOnWorker(
      Task::Gpu, [this, steps = cancel(), busy = process_exit::skipTeardown()](Lock& lock) mutable {
        error_ = lock.without(steps.connect);
        busy.reset();
        stage_ = Stage::Over;
        sequencer_.notify();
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
  lock.without([&, usesGpu = steps_.usesGpu] { wanted = usesGpu && usesGpu(); });
  if (wanted || stage_ == Stage::Running) {
    lock.without([&] { connect(); });  // This rank does not need it, so an error is of no concern.
  } else {
    Steps unused = cancel();
    lock.without([&] { unused = {}; });
  }
}

}  // namespace checked_nccl
