#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "c10d/operands.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

/// Programs make the same few calls over and over, so each is described only once. Thread-safe.
class CallCache {
 public:
  /// Returns the call that was built for the same arguments and caller, or else a new one.
  CallPtr find(const Operands& operands, const Caller& caller, FunctionRef<Call()> build);

 private:
  struct Slot {
    std::vector<std::uint64_t> key;
    /// The key holds raw addresses of the context and of the call's site. Keeping both alive stops
    /// a new object from reusing an address and hitting this slot.
    ContextPtr context;
    CallPtr call;
  };

  std::mutex mutex_;
  std::array<Slot, 128> slots_;
};

}  // namespace checked_nccl
