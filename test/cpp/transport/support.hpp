#pragma once

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <thread>

#include "eventually.hpp"
#include "os/os.hpp"

namespace checked_nccl::test {

/// Only for use inside `inOwnNetwork`.
inline bool setLoopback(bool up) {
  ifreq request{.ifr_ifrn = {"lo"}};
  request.ifr_flags = up ? IFF_UP : 0;
  const int socket = ::socket(AF_INET, SOCK_DGRAM, 0);
  const bool done = ::ioctl(socket, SIOCSIFFLAGS, &request) == 0;
  ::close(socket);
  return done;
}

/// Runs `body` on a thread in a new network namespace. Returns false where that is not allowed.
inline bool inOwnNetwork(const std::function<void()>& body) {
  bool allowed = false;
  std::thread([&] {
    allowed = ::unshare(CLONE_NEWNET) == 0 && setLoopback(true);
    if (allowed) {
      body();
    }
  }).join();
  return allowed;
}

}  // namespace checked_nccl::test
