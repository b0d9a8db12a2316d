#pragma once

#include <string>

namespace checked_nccl {

/// What NCCL takes this variable to be: from the environment, else from NCCL_CONF_FILE or
/// ~/.nccl.conf, else from /etc/nccl.conf. Empty if none has it.
std::string ncclVariable(const std::string& name);

}  // namespace checked_nccl
