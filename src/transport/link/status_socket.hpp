#pragma once

#include "transport/link/sockets.hpp"

namespace checked_nccl {

/// Where `checked-nccl status` finds a rank. The name tells the user, the job and the rank, so that
/// those of a stopped process are known too. It reads nothing, and answers only the rank's own
/// user.
class StatusSocket {
 public:
  StatusSocket(SocketContext& context, Rank self) : context_(context), self_(self) {}

  /// In place of the name that it had. Only the monitor may call this, once that has started.
  void listen(std::uint64_t job);
  void close() { acceptor_.shut(); }

 private:
  using Acceptor = Guarded<asio::basic_socket_acceptor<Stream>>;

  void awaitVisitor();
  void receive(int descriptor);

  SocketContext& context_;
  const Rank self_;
  Acceptor acceptor_{context_.io};
  asio::steady_timer retry_{context_.io};
};

}  // namespace checked_nccl
