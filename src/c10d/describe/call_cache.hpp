#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <mutex>
#include <span>
#include <vector>

#include "c10d/describe/operands.hpp"
#include "core/base/containers.hpp"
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
    /// The key holds raw addresses of the context, the purpose and the call's site. Keeping them
    /// alive stops a new object from reusing an address and hitting this slot.
    ContextPtr context;
    PurposePtr purpose;
    CallPtr call;
  };

  /// A call with no key is only built.
  [[gnu::noinline]] CallPtr add(std::uint64_t hash, std::span<const std::uint64_t> key,
                                const Caller& caller, FunctionRef<Call()> build);

  std::mutex mutex_;
  /// By the hash of the key.
  BoundedCache<boost::unordered_flat_map<std::uint64_t, Slot>, kMostCachedWeight> slots_;
};

}  // namespace checked_nccl
