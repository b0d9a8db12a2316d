#pragma once

#include <deque>
#include <mutex>

#include "transport/link/sockets.hpp"

namespace checked_nccl {

/// The connection to one rank, which is made again if it breaks. All methods are thread-safe.
class Sender : public std::enable_shared_from_this<Sender> {
 public:
  Sender(SocketContext& context, Rank to, const Stream::endpoint& endpoint, const Hello& hello)
      : context_(context), to_(to), endpoint_(endpoint), hello_(hello) {}

  void start();
  /// Writes on the calling thread, which saves waking the monitor, and means that a message has
  /// left even if the process ends the next moment.
  void send(std::string_view payload);
  void close();

  /// Whether the kernel has taken all that was sent, or the rank is gone.
  bool flushed() const;
  /// Whether the rank's host has acknowledged all that the kernel took.
  bool acknowledged();

 private:
  enum class Stage : std::uint8_t { Connecting, Open, AwaitingRoom, Closed };

  // These need `mutex_`.
  template <typename Step>
  auto then(Step step);
  void connect();
  void awaitEnd();
  void write();
  void fail(const SocketError& error);
  void shut(Stage next);

  SocketContext& context_;
  const Rank to_;
  const Stream::endpoint endpoint_;

  mutable std::mutex mutex_;
  Hello hello_;  ///< Counts the packets that the kernel has taken whole.
  Socket socket_{context_.io};
  asio::steady_timer retry_{context_.io};
  Stage stage_ = Stage::Connecting;
  std::uint64_t socketsShut_ = 0;
  int failedOpens_ = 0;
  std::deque<std::string> unsent_;
  std::size_t written_ = 0;  ///< Bytes of the first unsent packet.
};

}  // namespace checked_nccl
