#pragma once

#include <boost/asio/basic_socket_acceptor.hpp>
#include <list>
#include <map>
#include <mutex>

#include "transport/link/link.hpp"
#include "transport/link/sockets.hpp"

namespace checked_nccl {

/// Accepts connections, and reads those that begin with this rank's token.
class Receiver {
 public:
  Receiver(SocketContext& context, const Token& token) : context_(context), token_(token) {}

  /// Returns the endpoint as bound. Thread-safe, as is `takeDelivery`.
  Stream::endpoint listen(const Stream::endpoint& endpoint);
  std::optional<std::string> takeDelivery(Id key);

  /// For the monitor, at each tick. Frequent messages are acknowledged only then.
  void acknowledgeAll();

  /// Only once the monitor thread has ended.
  void close();

 private:
  using Acceptor = Guarded<asio::basic_socket_acceptor<Stream>>;
  struct Incoming;
  using IncomingPtr = std::shared_ptr<Incoming>;

  void awaitConnection(Acceptor& acceptor, int failures = 0);
  void awaitBytes(const IncomingPtr& incoming, void (Receiver::*read)(const IncomingPtr&));
  void readHello(const IncomingPtr& incoming);
  void takeBoard(const Incoming& incoming);
  void acknowledge(Incoming& incoming);
  void readPackets(const IncomingPtr& incoming);
  SocketError drain(Incoming& incoming);
  void drop(const IncomingPtr& incoming);

  SocketContext& context_;
  const Token token_;

  std::mutex mutex_;  ///< Guards the next two.
  std::list<Acceptor> acceptors_;
  std::map<Id, std::string> deliveries_;

  // The monitor thread's own.
  std::list<IncomingPtr> unverified_;  ///< Oldest first.
  std::list<IncomingPtr> verified_;
  std::map<Id, Inbox> inboxes_;
  std::array<char, 65536> scratch_{};
};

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
