#include "os/obstacles.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/os.hpp"
#include "os/thread_states.hpp"

namespace checked_nccl {
namespace {

/// The one descriptor that the call waits to read from, or -1.
int awaitedDescriptor(const SystemCall& call) {
  const auto [first, second, third, fourth] = call.arguments;
  switch (call.number) {
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
      return static_cast<int>(first);
#ifdef SYS_poll
    case SYS_poll:
    case SYS_restart_syscall:  // How a poll goes on, with its arguments, after the process's pause.
#endif
    case SYS_ppoll: {
      pollfd only{};
      return second == 1 && copyFrom(first, &only, sizeof only) && (only.events & POLLIN) != 0
                 ? only.fd
                 : -1;
    }
#ifdef SYS_select
    case SYS_select:
#endif
    case SYS_pselect6:  // As readline waits.
      return first == 1 && second != 0 ? STDIN_FILENO : -1;
    default:
      return -1;
  }
}

}  // namespace

Blockage blockageOf(std::int64_t thread) {
  const SystemCall call = systemCallOf(thread);
  const std::uintptr_t command = call.arguments[1];
  if (call.number == SYS_flock ||
      (call.number == SYS_fcntl && (command == F_SETLKW || command == F_OFD_SETLKW))) {
    return {Obstacle::FileLock};
  }
  const int descriptor = awaitedDescriptor(call);
  if (descriptor == STDIN_FILENO || ::isatty(descriptor) != 0) {
    return {Obstacle::Input};
  }
  sockaddr_in6 peer{};  // The port is at the same place for IPv4.
  socklen_t size = sizeof peer;
  const bool tcp = ::getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
                   (peer.sin6_family == AF_INET || peer.sin6_family == AF_INET6);
  return {.port = tcp ? ntohs(peer.sin6_port) : 0};
}

}  // namespace checked_nccl
