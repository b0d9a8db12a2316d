#pragma once

#include "c10d/describe/dialect.hpp"
#include "c10d/describe/operands.hpp"

namespace checked_nccl {

/// Says what NCCL would do with the arguments if torch's backend passed them on, and whether that
/// is expected to refuse them instead. It refuses nothing itself, as the backend's checks change
/// with its version. test/python/gpu/test_oracle.py holds it to what the real backends do.
Call describeForNccl(const Operands& operands, Dialect dialect, const Ranks& members,
                     std::size_t index);

}  // namespace checked_nccl
