#pragma once

// What a thread of this process is blocked on, from the system call that it is in.

#include "core/protocol/status.hpp"

namespace checked_nccl {

struct Blockage {
  Obstacle obstacle = Obstacle::None;
  int port = 0;  ///< Of the other end, if it waits to read from a TCP connection.
};

Blockage blockageOf(std::int64_t thread);

}  // namespace checked_nccl
