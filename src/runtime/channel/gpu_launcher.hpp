#pragma once

#include <set>
#include <span>

#include "runtime/channel/sequencer.hpp"
#include "runtime/gpu/gpu_queue.hpp"

namespace checked_nccl {

/// Makes a lane's GPU calls: each is launched on its own thread, and the GPU runs it later.
class GpuLauncher {
 public:
  using Launch = FunctionRef<GpuLaunch()>;

  /// Null, or the backend's last words once it has lost a connection. It is shared because every
  /// poll takes a copy, which must not allocate.
  using BrokenTest = std::shared_ptr<const std::function<const char*()>>;

  struct Replayed {
    std::shared_ptr<GpuLauncher> launcher;
    CallPtr call;
  };

  GpuLauncher(Sequencer& sequencer, GpuQueue& queue) : sequencer_(sequencer), queue_(queue) {}

  // For the program's threads. These take the job's lock.

  Hold usualHold() const { return sequencer_.usualHold(); }

  /// Launches after a wait for the peers. If they have agreed by then and all
  /// check the call's values, this returns once those are cleared.
  void launch(const StepCall& call, Launch launch, Hold hold, std::optional<Time> timeout,
              std::optional<FunctionRef<SummaryPtr()>> summarise = {});

  /// Counts a call that is on the GPU already, and then waits at its gate.
  void follow(CallPtr call, const GpuLaunch& launched);

  /// Runs `launch`, which starts all the calls that were batched.
  void endBatch(Launch launch);

  /// Makes the calls of a CUDA graph, which `launch` starts all at once. They may be of several
  /// lanes, and there is at least one.
  static void replay(std::span<const Replayed> calls, Launch launch);

  /// DDP has made the current stream wait for its buckets. `mark` marks that, if it is needed.
  void noteReduced(Launch mark);

  // For the channel, which holds the lock.

  BrokenTest swapBrokenTest(BrokenTest test) { return std::exchange(isBroken_, std::move(test)); }
  void handle(const Event& event);
  void tick(Time now);
  bool isConnecting() const { return mayConnect_ && mayConnect_->ticks > 1; }

 private:
  /// A launch in which NCCL may connect: of the first collective, a send, a recv or a batch.
  struct Connecting {
    CallId call;
    int ticks = 0;  ///< Since the peers have made their calls too.
  };

  void admit(Lock& lock, const CallId& id);
  std::uint64_t nextLaunch() { return sequencer_.monitor().node().own().noteActivity(); }
  void enter(const CallId& id, std::uint64_t launch);
  void markWaited(const CallId& id, bool waited);
  void track(std::uint64_t launch, std::size_t calls, const GpuLaunch& launched);
  using Submitted = std::vector<std::pair<GpuLauncher*, CallId>>;

  static void withdraw(const Submitted& submitted);
  void passGate(Lock& lock, const CallId& id);
  void left(const CallId& id);
  void refused(Lock& lock, const CallId& id, const std::exception_ptr& error, Time maxWait);
  void checkValues(Lock& lock, const CallId& id, FunctionRef<SummaryPtr()> summarise);
  void poll(Lock& lock);

  Sequencer& sequencer_;
  GpuQueue& queue_;
  GpuWaits waits_;
  BrokenTest isBroken_;
  std::set<CallId> checkingValues_;
  std::set<CallId>
      unmatched_;  ///< Sends and recvs that have left the GPU, as a small send can, unpaired.
  std::optional<Connecting> mayConnect_;
  std::size_t sincePoll_ = 0;
  bool polling_ = false;
  bool connected_ = false;  ///< A collective has been launched.
};

}  // namespace checked_nccl
