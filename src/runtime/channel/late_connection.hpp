#pragma once

#include "core/base/timing.hpp"
#include "runtime/channel/sequencer.hpp"

namespace checked_nccl {

/// Connects an inner backend that was made unconnected, since its job may never use a GPU.
///
/// Connecting takes every member, so it runs on a worker, whatever the program is doing.
class LateConnection {
 public:
  struct Steps {
    std::function<void()> connect;
    std::function<bool()> usesGpu;  ///< Whether this process has begun to.
  };

  explicit LateConnection(Sequencer& sequencer) : sequencer_(sequencer) {}

  // For the program's threads. These take the job's lock.

  /// The backend is unconnected, and is to connect when any member asks.
  void prepare(Steps steps) {
    const Lock lock(sequencer_.monitor());
    steps_ = std::move(steps);
    if (sequencer_.lane() != nullptr && sequencer_.lane()->connectRequested()) {
      start();
    }
  }

  /// Asks all members to connect, and waits until this one has.
  void connect() {
    constexpr Time kGrace = std::chrono::seconds(3);  // A member can connect, and leave, first.
    sequencer_.monitor().run([&](Lock& lock) {
      sequencer_.raiseIfOver(lock);
      sequencer_.monitor().node().askToConnect(*sequencer_.lane());
      for (Time deadline = monotonicNow() + kForever; stage_ != Stage::Over;) {
        sequencer_.raiseIfOver(lock);
        deadline = possible() ? deadline : std::min(deadline, monotonicNow() + kGrace);
        if (monotonicNow() >= deadline) {
          throw std::runtime_error(
              "checked_nccl: NCCL cannot connect, since a rank left this group before any had used "
              "a "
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

  // For the channel, which holds the lock.

  /// Does nothing unless it is prepared, and has not started.
  void start() {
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

  /// On plain NCCL the others could go on without this rank, so one that uses a GPU connects first.
  void beforeLeaving(Lock& lock) {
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

  /// Makes sure that it never starts. The result must be dropped without the lock.
  Steps cancel() { return std::exchange(steps_, {}); }
  bool backendBusy() const { return stage_ == Stage::Running || error_; }

 private:
  enum class Stage : std::uint8_t { Idle, Running, Over };

  bool possible() {
    const Peers& peers = sequencer_.monitor().node().peers();
    return sequencer_.healthy() &&
           std::ranges::none_of(sequencer_.lane()->spec().members,
                                [&](Rank rank) { return peers.gone(rank); });
  }

  Sequencer& sequencer_;
  Steps steps_;
  Stage stage_ = Stage::Idle;
  std::exception_ptr error_;
};

}  // namespace checked_nccl
