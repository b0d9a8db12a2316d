#pragma once

// What both ends of a connection have in common.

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

  /// Calls `lost` on the monitor thread, later, so the caller may hold a lock.
  void reportLoss(std::string text) {
    asio::post(io, [this, text = std::move(text)] { handlers.lost(text); });
  }
};

/// A lack of descriptors may pass, so it is reported only when it has lasted this many ticks.
inline constexpr int kTicksWithoutDescriptors = 40;

inline SocketError lastSocketError() { return {errno, boost::system::system_category()}; }

/// Errors that only the end of the other process gives. Any other may pass, and is retried.
inline bool meansGone(const SocketError& error) {
  return error == asio::error::eof || error == asio::error::connection_refused ||
         error == asio::error::connection_reset || error == asio::error::broken_pipe;
}

}  // namespace checked_nccl
