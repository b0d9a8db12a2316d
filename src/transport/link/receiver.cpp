#include "transport/link/receiver.hpp"

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

/// Connections that have not shown a token. Beyond this many, the oldest is dropped.
constexpr std::size_t kMostUnverified = 128;

struct Receiver::Incoming {
  explicit Incoming(asio::io_context& io) : socket(io) {}

  Socket socket;
  Hello hello;
  std::size_t helloBytes = 0;
  Descriptor board;
  PacketReader packets;
  std::optional<std::uint64_t> acknowledged;
  bool urgent = true;  ///< The sender may be waiting for that.
};

Stream::endpoint Receiver::listen(const Stream::endpoint& endpoint) {
  const std::scoped_lock lock(mutex_);
  Acceptor& acceptor = acceptors_.emplace_back(context_.io, endpoint, /*reuse_addr=*/false);
  acceptor.guard();
  acceptor.non_blocking(true);
  const Stream::endpoint bound = acceptor.local_endpoint();
  awaitConnection(acceptor);
  return bound;
}

std::optional<std::string> Receiver::takeDelivery(Id key) {
  const std::scoped_lock lock(mutex_);
  auto entry = deliveries_.extract(key);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

void Receiver::close() {
  const std::scoped_lock lock(mutex_);
  std::ranges::for_each(acceptors_, &Acceptor::shut);
  verified_.splice(verified_.end(), unverified_);
  for (const IncomingPtr& incoming : verified_) {
    incoming->socket.shut();
  }
}

/// Waits first, since without a free descriptor `accept` fails even if nobody is connecting.
void Receiver::awaitConnection(Acceptor& acceptor, int failures) {
  acceptor.async_wait(Acceptor::wait_read, [this, &acceptor, failures](SocketError error) {
    const auto incoming = std::make_shared<Incoming>(context_.io);
    if (acceptor.accept(incoming->socket, error)) {
      if (failures == kTicksWithoutDescriptors) {
        context_.handlers.lost(cat("a connection could not be accepted (", error.message(), ")"));
      }
      const auto timer = std::make_shared<asio::steady_timer>(context_.io, context_.tickEvery);
      timer->async_wait([this, &acceptor, failures, timer](const SocketError&) {
        awaitConnection(acceptor, failures + 1);
      });
      return;
    }
    awaitConnection(acceptor);
    incoming->socket.guard();
    keepAlive(incoming->socket.native_handle());
    unverified_.push_back(incoming);
    readHello(incoming);
    if (unverified_.size() > kMostUnverified) {
      drop(IncomingPtr(unverified_.front()));
    }
  });
}

void Receiver::awaitBytes(const IncomingPtr& incoming, void (Receiver::*read)(const IncomingPtr&)) {
  incoming->socket.async_wait(Socket::wait_read, [this, incoming, read](const SocketError&) {
    if (incoming->socket.is_open()) {
      (this->*read)(incoming);
    }
  });
}

void Receiver::readHello(const IncomingPtr& incoming) {
  Hello& hello = incoming->hello;
  const std::span whole(reinterpret_cast<char*>(&hello), sizeof hello);
  const long count = receiveWithDescriptor(incoming->socket.native_handle(),
                                           whole.subspan(incoming->helloBytes), incoming->board);
  const bool alive = count > 0 || (count < 0 && errno == EAGAIN);
  incoming->helloBytes += static_cast<std::size_t>(std::max(count, 0L));
  if (alive && incoming->helloBytes < sizeof hello) {
    awaitBytes(incoming, &Receiver::readHello);
  } else if (!alive) {
    drop(incoming);
  } else if (((hello.token[0] ^ token_[0]) | (hello.token[1] ^ token_[1])) != 0) {
    ::send(incoming->socket.native_handle(), &kWrongToken, sizeof kWrongToken,
           MSG_DONTWAIT | MSG_NOSIGNAL);
    drop(incoming);
  } else if (hello.carries == Hello::Carries::Board) {
    drop(incoming);
    takeBoard(*incoming);
  } else {
    unverified_.remove(incoming);
    verified_.push_back(incoming);
    incoming->socket.non_blocking(true);
    readPackets(incoming);
  }
}

void Receiver::takeBoard(const Incoming& incoming) {
  const Hello& hello = incoming.hello;
  if (auto memory = mapSharedMemory(incoming.board, hello.count)) {
    context_.handlers.board(hello.id, std::move(memory), hello.count);
  } else {
    context_.handlers.lost(
        cat("a group's shared memory from rank ", hello.from, " could not be ",
            incoming.board ? "mapped" : "received, as happens at the limit of open files"));
  }
}

void Receiver::acknowledge(Incoming& incoming) {
  const std::uint64_t count = inboxes_[incoming.hello.id].received;
  incoming.urgent = false;
  if (std::exchange(incoming.acknowledged, count) != count &&
      ::send(incoming.socket.native_handle(), &count, sizeof count, MSG_DONTWAIT | MSG_NOSIGNAL) !=
          sizeof count) {
    ::shutdown(incoming.socket.native_handle(), SHUT_RDWR);  // The next connection does better.
  }
}

void Receiver::acknowledgeAll() {
  std::ranges::for_each(verified_, [&](const IncomingPtr& incoming) { acknowledge(*incoming); });
}

void Receiver::readPackets(const IncomingPtr& incoming) {
  const SocketError error = drain(*incoming);
  if (error == asio::error::would_block) {
    if (incoming->urgent) {
      acknowledge(*incoming);
    }
    awaitBytes(incoming, &Receiver::readPackets);
    return;
  }
  drop(incoming);
  if (incoming->hello.carries == Hello::Carries::Messages) {
    context_.probe(incoming->hello.from);
  }
}

SocketError Receiver::drain(Incoming& incoming) {
  Hello& hello = incoming.hello;
  SocketError error;
  while (!error) {
    const std::size_t count = incoming.socket.read_some(asio::buffer(scratch_), error);
    if (incoming.packets.broken()) {
      continue;  // A new connection would only bring the same packet.
    }
    incoming.packets.feed({scratch_.data(), count});
    while (const auto payload = incoming.packets.next()) {
      if (!inboxes_[hello.id].admit(hello.count++)) {
        continue;
      }
      if (hello.carries == Hello::Carries::Delivery) {
        const std::scoped_lock lock(mutex_);
        deliveries_[hello.id] = *payload;
        incoming.urgent = true;
      } else if (const std::optional<Message> message = decode(*payload)) {
        incoming.urgent = incoming.urgent || std::holds_alternative<FinalStatus>(*message);
        context_.handlers.message(hello.from, *message);
      } else {
        context_.handlers.lost(cat("a message from rank ", hello.from, " could not be decoded"));
      }
    }
    if (incoming.packets.broken()) {
      context_.handlers.lost(cat("a message from rank ", hello.from,
                                 " was not read, since it is over ", kLargestPacket,
                                 " bytes long"));
    }
  }
  return error;
}

void Receiver::drop(const IncomingPtr& incoming) {
  incoming->socket.shut();
  unverified_.remove(incoming);
  verified_.remove(incoming);
}

}  // namespace checked_nccl
