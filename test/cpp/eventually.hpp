#pragma once

#include <functional>
#include <thread>

#include "os/os.hpp"

namespace checked_nccl::test {

/// Waits until `condition` holds, for 30 s at most.
inline bool eventually(const std::function<bool()>& condition) {
  for (const Time end = monotonicNow() + std::chrono::seconds(30); monotonicNow() < end;
       std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
    if (condition()) {
      return true;
    }
  }
  return false;
}

}  // namespace checked_nccl::test
