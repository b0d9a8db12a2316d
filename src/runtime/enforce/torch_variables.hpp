#pragma once

#include <cstdlib>

namespace checked_nccl {

/// Apart from `Enforcer`, since the library `checked_nccl::nccl` does not link to the runtime.
inline void setTorchVariable(const char* name, const char* value) { ::setenv(name, value, 1); }

}  // namespace checked_nccl
