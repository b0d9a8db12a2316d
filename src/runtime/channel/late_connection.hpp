#pragma once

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
  void prepare(Steps steps);

  /// Asks all members to connect, and waits until this one has.
  void connect();

  // For the channel, which holds the lock.

  /// Does nothing unless it is prepared, and has not started.
  void start();

  /// On plain NCCL the others could go on without this rank, so one that uses a GPU connects first.
  void beforeLeaving(Lock& lock);

  /// Makes sure that it never starts. The result must be dropped without the lock.
  Steps cancel() { return std::exchange(steps_, {}); }
  bool backendBusy() const { return stage_ == Stage::Running || error_; }

 private:
  enum class Stage : std::uint8_t { Idle, Running, Over };

  bool possible();

  Sequencer& sequencer_;
  Steps steps_;
  Stage stage_ = Stage::Idle;
  std::exception_ptr error_;
};

}  // namespace checked_nccl
