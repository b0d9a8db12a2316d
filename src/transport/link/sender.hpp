#pragma once

#include <mutex>

#include "transport/link/link.hpp"
#include "transport/link/sockets.hpp"

namespace checked_nccl {

/// The sending end of a link, and its connection, which is made again whenever it breaks. Only a
/// refused connection is the rank's death. All methods are thread-safe.
class Sender : public std::enable_shared_from_this<Sender> {
 public:
  Sender(SocketContext& context, Rank to, const Stream::endpoint& endpoint, const Hello& hello)
      : context_(context), to_(to), endpoint_(endpoint), hello_(hello) {}

  void start();
  /// Writes on the calling thread, which saves waking the monitor, and means that a message has
  /// left even if the process ends the next moment.
  void send(std::string_view payload);
  void close();

  /// Whether the rank has handled all that was sent, or is gone.
  bool flushed() const;
  /// Whether the rank's host has acknowledged all that the kernel took.
  bool acknowledged();

 private:
  /// A connection that is made again is `Greeting` until the rank answers. Otherwise a stopped rank
  /// would be sent the same backlog, and the connection time out on it, over and over.
  enum class Stage : std::uint8_t { Connecting, Greeting, Open, AwaitingRoom, Closed };

  // These need `mutex_`.
  template <typename Step>
  auto then(Step step);
  void connect();
  void greet();
  void readAcknowledgements();
  void write();
  void fail(const SocketError& error);
  void giveUp(bool hostLost);
  void shut(Stage next);

  SocketContext& context_;
  const Rank to_;
  const Stream::endpoint endpoint_;

  mutable std::mutex mutex_;
  Hello hello_;
  Outbox<std::string> outbox_;
  Socket socket_{context_.io};
  asio::steady_timer timer_{context_.io};
  Stage stage_ = Stage::Connecting;
  std::uint64_t socketsShut_ = 0;
  int failedOpens_ = 0;
  bool greeted_ = false;
  Time attemptedAt_{};
  Time unreached_{};         ///< How long the attempts to connect have taken, since one succeeded.
  std::uint64_t count_ = 0;  ///< The acknowledgement that is being read.
  int breaks_ = 0;           ///< Connections that have failed since the last acknowledgement.
  std::size_t written_ = 0;  ///< Bytes of the outbox's next packet.
};

}  // namespace checked_nccl
