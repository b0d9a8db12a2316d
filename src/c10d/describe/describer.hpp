#pragma once

#include <stdexcept>

#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// Arguments that the inner backend would reject on this rank alone.
struct Malformed : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Turns the arguments of a collective into a Call, for any backend but NCCL. It throws Malformed
/// where the inner backend would refuse them, so that a rejected call takes no sequence number.
Call describeForHost(const Operands& operands, Dialect dialect, const Ranks& members,
                     std::size_t index);

/// Says what NCCL would do with the arguments if torch's backend passed them on, and whether that
/// is expected to refuse them instead. It refuses nothing itself, as the backend's checks change
/// with its version. test/python/gpu/test_oracle.py holds it to what the real backends do.
Call describeForNccl(const Operands& operands, Dialect dialect, const Ranks& members,
                     std::size_t index);

}  // namespace checked_nccl
