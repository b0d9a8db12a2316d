#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <span>

#include "core/messages.hpp"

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

  const Ticket& ticket() const { return ticket_; }
  bool ended() const { return ended_.load(); }

  /// Valid once `ended`.
  const std::exception_ptr& error() const { return error_; }

 private:
  friend class Channel;

  // Guarded by the job's lock.
  Ticket ticket_;
  Rank sender_ = kAnyRank;
  std::int64_t thread_ = 0;
  bool matched_ = false;
  bool returned_ = false;  ///< The inner backend is done with it.
  std::exception_ptr error_;
  ReportPtr report_;
  std::atomic<bool> ended_ = false;
};
using OperationPtr = std::shared_ptr<Operation>;

}  // namespace checked_nccl
