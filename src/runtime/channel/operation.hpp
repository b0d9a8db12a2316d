#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <span>

#include "core/protocol/messages.hpp"

namespace checked_nccl {

class Channel;

/// A call whose launch and end the checker sees to, so that waiting for it can always be woken.
///
/// It may hold tensors, and dropping one can take the GIL. So it is never destroyed under the
/// job's lock or on the monitor thread.
class Operation {
 public:
  /// Takes the inner backend's error, or null. May be called on any thread, once.
  using Done = std::function<void(std::exception_ptr)>;

  virtual ~Operation() = default;

  /// Hands the call to the inner backend without waiting for it. For a recv, `sender` is whose
  /// message it was matched with.
  virtual void launch(Rank sender, Done done) = 0;

  /// Passes the outcome to the program, and so may run its callbacks. Unless `mayBlock`, it does
  /// nothing and returns false where there could be any.
  virtual bool settle(const std::exception_ptr& error, bool mayBlock) = 0;

  /// The memory of the future that the program has taken, if it has. Must not block.
  virtual std::span<const std::byte> future() const = 0;

  /// Ends that future with an error, so that its waiter sees Ctrl-C. The call itself goes on.
  virtual void interrupt() {}

  /// For an audited call that has ended without an error: looks at its result, which takes a while.
  virtual SummaryPtr summarise() { return nullptr; }

  const CallId& callId() const { return callId_; }
  bool ended() const { return ended_.load(); }

  /// Valid once `ended`.
  const std::exception_ptr& error() const { return error_; }

 private:
  friend class Channel;

  // Guarded by the job's lock.
  CallId callId_;
  Rank sender_ = kAnyRank;
  std::int64_t thread_ = 0;
  bool matched_ = false;
  bool returned_ = false;  ///< The inner backend is done with it.
  SummaryPtr summary_;
  std::exception_ptr error_;
  ReportPtr report_;
  std::atomic<bool> ended_ = false;
};
using OperationPtr = std::shared_ptr<Operation>;

/// A collective whose arguments are still its caller's. It becomes an Operation only if it has to.
class Attempt {
 public:
  virtual ~Attempt() = default;

  /// Hands it to the inner backend. Returns whether it is over already, and without an error.
  virtual bool launch() noexcept = 0;

  /// After `launch`, the operation's own launch only picks up where that left off.
  virtual OperationPtr keep() = 0;
};

/// Tells whether a GPU has got past some point, without waiting for it.
class GpuProgress {
 public:
  enum class State : std::uint8_t { Pending, Done, Failed };

  virtual ~GpuProgress() = default;

  /// Calls into the GPU's driver, which can hang, so the monitor never asks.
  virtual State poll() = 0;
};

/// What is known of a launch that returned before its work was done.
struct GpuLaunch {
  std::shared_ptr<GpuProgress> progress;  ///< Null where its end cannot be learnt.
  std::uint64_t stream = 0;  ///< Launches with the same one run in turn. 0 if not known.
  bool batched = false;      ///< It reaches the GPU only at `Channel::endBatch`.
};

}  // namespace checked_nccl
