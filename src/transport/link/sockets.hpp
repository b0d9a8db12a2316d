#pragma once

// What both ends of a connection have in common.

#include <netinet/tcp.h>

#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "os/fork_guard.hpp"
#include "transport/link/network.hpp"

namespace checked_nccl {

namespace asio = boost::asio;
using SocketError = boost::system::error_code;
using Stream = asio::generic::stream_protocol;

/// An Asio socket that forked children do not keep.
template <typename Base>
struct Guarded : Base {
  using Base::Base;
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { shut(); }

  void guard() { guardDescriptor(this->native_handle()); }
  void shut() {
    if (this->is_open()) {
      releaseDescriptor(this->native_handle());
      SocketError ignored;
      std::ignore = this->close(ignored);
    }
  }
};
using Socket = Guarded<Stream::socket>;

/// What every connection of one Network uses.
struct SocketContext {
  const Time tickEvery;
  const Network::Handlers handlers;  ///< None of these throws.
  asio::io_context io;
  std::function<void(Rank)> probe;  ///< Finds out whether the rank is still there.

  /// Calls `lost` on the monitor thread, later, so the caller may hold a lock.
  void reportLoss(std::string text) {
    asio::post(io, [this, text = std::move(text)] { handlers.lost(text); });
  }
};

/// A lack of descriptors may pass, so it is reported only when it has lasted this many ticks.
inline constexpr int kTicksWithoutDescriptors = 40;

inline SocketError lastSocketError() { return {errno, boost::system::system_category()}; }

/// Has the kernel ping an idle TCP connection, and end one that stays unanswered. The other kernel
/// answers for a process that is stopped or swapped out.
inline void keepAlive(int socket) {
  for (const auto& [level, option, value] : {std::tuple(SOL_SOCKET, SO_KEEPALIVE, 1),
                                             {IPPROTO_TCP, TCP_KEEPIDLE, 4},
                                             {IPPROTO_TCP, TCP_KEEPINTVL, 2},
                                             {IPPROTO_TCP, TCP_KEEPCNT, 3},
                                             {IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000},
                                             {IPPROTO_TCP, TCP_NODELAY, 1}}) {
    ::setsockopt(socket, level, option, &value, sizeof value);
  }
}

}  // namespace checked_nccl
