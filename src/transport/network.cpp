#include "transport/network.hpp"

#include <linux/sockios.h>
#include <pthread.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/datagram_protocol.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <deque>
#include <list>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "os/fork_guard.hpp"
#include "transport/host.hpp"
#include "transport/shared_memory.hpp"

namespace checked_nccl {
namespace {

namespace asio = boost::asio;
using Error = boost::system::error_code;
using Stream = asio::generic::stream_protocol;
using Datagram = asio::local::datagram_protocol;

/// Connections that have not shown a token. Beyond this many, the oldest is dropped.
constexpr std::size_t kMostUnverified = 128;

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
      Error ignored;
      std::ignore = this->close(ignored);
    }
  }
};
using Socket = Guarded<Stream::socket>;
using Acceptor = Guarded<asio::basic_socket_acceptor<Stream>>;

/// A name in Linux's abstract namespace, which leaves no file behind.
std::string localName(const Contact& contact, std::string_view use) {
  return cat('\0', "checked_nccl/", contact.name, "/", use);
}

Stream::endpoint localEndpoint(const Contact& contact) {
  return asio::local::stream_protocol::endpoint(localName(contact, "messages"));
}

std::string_view bytesOf(const Hello& hello) {
  return {reinterpret_cast<const char*>(&hello), sizeof hello};
}

/// Errors that only the end of the other process gives. Any other may pass, and is retried.
bool meansGone(const Error& error) {
  return error == asio::error::eof || error == asio::error::connection_refused ||
         error == asio::error::connection_reset || error == asio::error::broken_pipe;
}

struct Outgoing {
  Outgoing(asio::io_context& io, Rank to, Contact where)
      : rank(to), contact(std::move(where)), socket(io) {}

  enum class Stage : std::uint8_t { Idle, Connecting, Open, Closed };

  Rank rank;
  Contact contact;
  Socket socket;
  Stage stage = Stage::Idle;
  bool wanted = false;
  bool awaitingRoom = false;
  std::string unsent;
  char neverSent = 0;
};
using OutgoingPtr = std::shared_ptr<Outgoing>;

/// Owned by the monitor thread.
struct Incoming {
  explicit Incoming(asio::io_context& io) : socket(io) {}

  Socket socket;
  Hello hello;
  std::size_t helloBytes = 0;
  Descriptor board;
  PacketReader packets;
};
using IncomingPtr = std::shared_ptr<Incoming>;

}  // namespace

class Network::State {
 public:
  State(Rank self, std::uint64_t host, Time tickEvery, Handlers handlers)
      : self_(self),
        tickEvery_(tickEvery),
        handlers_(std::move(handlers)),
        contact_{host, randomNumber(), {randomNumber(), randomNumber()}} {
    listen(localEndpoint(contact_));
    wakeSocket_.open();
    wakeSocket_.guard();
    wakeSocket_.bind(Datagram::endpoint(localName(contact_, "wake")));
    awaitWakeUp();
    awaitTick();
    // The program's signals must interrupt the program's threads, so the monitor takes none.
    sigset_t all;
    sigset_t before;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    thread_ = std::thread([this] { io_.run(); });
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    ::pthread_setname_np(thread_.native_handle(), "checked_monitor");
  }

 private:
  friend class Network;

  Acceptor& listen(const Stream::endpoint& endpoint) {
    Acceptor& acceptor = acceptors_.emplace_back(io_);
    acceptor.open(endpoint.protocol());
    acceptor.guard();
    acceptor.bind(endpoint);
    acceptor.listen();
    asio::post(io_, [this, &acceptor] { awaitConnection(acceptor); });
    return acceptor;
  }

  void awaitTick() {
    timer_.expires_after(tickEvery_);
    timer_.async_wait([this](const Error&) {
      for (Acceptor* acceptor : std::exchange(resting_, {})) {
        awaitConnection(*acceptor);
      }
      for (const OutgoingPtr& peer : std::exchange(retries_, {})) {
        const std::scoped_lock lock(mutex_);
        connect(peer);
      }
      handlers_.tick();
      awaitTick();
    });
  }

  void awaitWakeUp() {
    wakeSocket_.async_receive(asio::buffer(scratch_.data(), 1), [this](const Error&, std::size_t) {
      handlers_.woken();
      awaitWakeUp();
    });
  }

  void awaitConnection(Acceptor& acceptor) {
    auto incoming = std::make_shared<Incoming>(io_);
    acceptor.async_accept(incoming->socket, [this, &acceptor, incoming](const Error& error) {
      if (error) {  // Out of descriptors, most likely. Try again at the next tick.
        resting_.push_back(&acceptor);
        return;
      }
      incoming->socket.guard();
      incoming_.push_back(incoming);
      unverified_.push_back(incoming);
      readHello(incoming);
      if (unverified_.size() > kMostUnverified) {
        drop(IncomingPtr(unverified_.front()));
      }
      awaitConnection(acceptor);
    });
  }

  void drop(const IncomingPtr& incoming) {
    incoming->socket.shut();
    std::erase(unverified_, incoming);
    incoming_.remove(incoming);
  }

  void readHello(const IncomingPtr& incoming) {
    Hello& hello = incoming->hello;
    const std::span whole(reinterpret_cast<char*>(&hello), sizeof hello);
    const long count = receiveWithDescriptor(incoming->socket.native_handle(),
                                             whole.subspan(incoming->helloBytes), incoming->board);
    const bool alive = count > 0 || (count < 0 && errno == EAGAIN);
    incoming->helloBytes += static_cast<std::size_t>(std::max(count, 0L));
    if (alive && incoming->helloBytes < sizeof hello) {
      incoming->socket.async_wait(Socket::wait_read, [this, incoming](const Error& error) {
        if (!error && incoming->socket.is_open()) {
          readHello(incoming);
        }
      });
      return;
    }
    const Token& token = contact_.token;
    const bool admitted = alive && ((hello.token[0] ^ token[0]) | (hello.token[1] ^ token[1])) == 0;
    if (admitted && hello.lane == 0) {
      std::erase(unverified_, incoming);
      readPackets(incoming);
      return;
    }
    drop(incoming);
    if (auto memory = admitted ? mapSharedMemory(incoming->board, hello.boardBytes) : nullptr) {
      handlers_.board(hello.lane, std::move(memory), hello.boardBytes);
    }
  }

  void readPackets(const IncomingPtr& incoming) {
    const auto from = static_cast<Rank>(incoming->hello.from);
    Error error;
    std::ignore = incoming->socket.non_blocking(true, error);
    while (!error && !incoming->packets.broken()) {
      const std::size_t count = incoming->socket.read_some(asio::buffer(scratch_), error);
      incoming->packets.feed({scratch_.data(), count});
      while (const auto payload = incoming->packets.next()) {
        if (const std::optional<Message> message = decode(*payload)) {
          handlers_.message(from, *message);
        }
      }
    }
    if (error == asio::error::would_block) {
      incoming->socket.async_wait(Socket::wait_read,
                                  [this, incoming](const Error&) { readPackets(incoming); });
      return;
    }
    drop(incoming);
    if (meansGone(error)) {
      handlers_.gone(from);
    }
  }

  /// Needs `mutex_`.
  OutgoingPtr want(Rank rank) {
    const auto found = outgoing_.find(rank);
    if (found == outgoing_.end() || stopped_ || found->second->stage == Outgoing::Stage::Closed) {
      return nullptr;
    }
    if (!std::exchange(found->second->wanted, true)) {
      connect(found->second);
    }
    return found->second;
  }

  /// Needs `mutex_`.
  void connect(const OutgoingPtr& peer) {
    if (peer->stage != Outgoing::Stage::Idle) {
      return;
    }
    peer->stage = Outgoing::Stage::Connecting;
    const bool local = peer->contact.host == contact_.host;
    Error error;
    const Stream::endpoint endpoint =
        local ? localEndpoint(peer->contact)
              : asio::ip::tcp::endpoint(asio::ip::make_address(peer->contact.address, error),
                                        peer->contact.port);
    if (error || peer->socket.open(endpoint.protocol(), error)) {
      asio::post(io_, [this, peer, error] { lose(peer, error); });
      return;
    }
    peer->socket.guard();
    std::ignore = peer->socket.set_option(asio::ip::tcp::no_delay(true), error);
    peer->socket.async_connect(endpoint, [this, peer](const Error& failure) {
      if (failure) {
        lose(peer, failure);
        return;
      }
      const std::scoped_lock lock(mutex_);
      if (peer->stage != Outgoing::Stage::Connecting) {
        return;
      }
      peer->stage = Outgoing::Stage::Open;
      peer->unsent.insert(0, bytesOf(Hello{peer->contact.token, self_}));
      write(peer);
      peer->socket.async_read_some(asio::buffer(&peer->neverSent, 1),
                                   [this, peer](const Error& end, std::size_t) {
                                     lose(peer, end ? end : Error(asio::error::eof));
                                   });
    });
  }

  /// Needs `mutex_`. It writes on the calling thread, which saves waking the monitor, and means
  /// that a message has left even if the process ends the next moment.
  void write(const OutgoingPtr& peer) {
    if (peer->stage != Outgoing::Stage::Open || peer->awaitingRoom || peer->unsent.empty()) {
      return;
    }
    const long count = ::send(peer->socket.native_handle(), peer->unsent.data(),
                              peer->unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) {
      return;  // The pending read reports the failure.
    }
    peer->unsent.erase(0, static_cast<std::size_t>(std::max(count, 0L)));
    if (!peer->unsent.empty()) {
      peer->awaitingRoom = true;
      peer->socket.async_wait(Socket::wait_write, [this, peer](const Error&) {
        const std::scoped_lock lock(mutex_);
        peer->awaitingRoom = false;
        write(peer);
      });
    }
  }

  void lose(const OutgoingPtr& peer, const Error& error) {
    {
      const std::scoped_lock lock(mutex_);
      if (peer->stage == Outgoing::Stage::Closed) {
        return;
      }
      if (peer->stage == Outgoing::Stage::Open || meansGone(error)) {
        peer->unsent.clear();  // It may begin in the middle of a packet.
      }
      peer->socket.shut();
      peer->stage = meansGone(error) ? Outgoing::Stage::Closed : Outgoing::Stage::Idle;
    }
    if (meansGone(error)) {
      handlers_.gone(peer->rank);
    } else {
      retries_.push_back(peer);
    }
  }

  const Rank self_;
  const Time tickEvery_;
  const Handlers handlers_;
  asio::io_context io_;

  mutable std::mutex mutex_;  ///< Guards the next five, and every Outgoing.
  Contact contact_;           ///< Only its address and port ever change.
  std::unordered_map<Rank, OutgoingPtr> outgoing_;
  std::list<Acceptor> acceptors_;
  Guarded<Datagram::socket> wakeSocket_{io_};
  bool stopped_ = false;
  std::size_t voteMessages_ = 0;

  // The monitor thread's own.
  asio::steady_timer timer_{io_};
  std::list<IncomingPtr> incoming_;
  std::deque<IncomingPtr> unverified_;
  std::vector<Acceptor*> resting_;
  std::vector<OutgoingPtr> retries_;
  std::array<char, 65536> scratch_{};
  std::thread thread_;
};

Network::Network(Rank self, std::uint64_t host, Time tickEvery, Handlers handlers)
    : state_(std::make_unique<State>(self, host, tickEvery, std::move(handlers))) {}

Network::~Network() { stop(); }

Contact Network::contact() const {
  const std::scoped_lock lock(state_->mutex_);
  return state_->contact_;
}

void Network::listenOnTcp(const std::string& address) {
  const std::scoped_lock lock(state_->mutex_);
  if (state_->contact_.address.empty()) {
    asio::ip::tcp::endpoint endpoint(asio::ip::make_address(address), 0);
    const Stream::endpoint bound = state_->listen(endpoint).local_endpoint();
    std::memcpy(endpoint.data(), bound.data(), endpoint.size());
    state_->contact_.address = address;
    state_->contact_.port = endpoint.port();
  }
}

bool Network::add(Rank rank, const Contact& contact) {
  const std::scoped_lock lock(state_->mutex_);
  OutgoingPtr& peer = state_->outgoing_[rank];
  if (peer && peer->contact.name == contact.name) {
    peer->contact = contact;
    return false;
  }
  if (peer) {
    peer->stage = Outgoing::Stage::Closed;
    peer->socket.shut();
  }
  peer = std::make_shared<Outgoing>(state_->io_, rank, contact);
  return true;
}

std::uint64_t Network::hostOf(Rank rank) const {
  const std::scoped_lock lock(state_->mutex_);
  return state_->outgoing_.at(rank)->contact.host;
}

void Network::watch(Rank rank) {
  const std::scoped_lock lock(state_->mutex_);
  state_->want(rank);
}

void Network::send(Rank to, const Message& message) {
  const std::string payload = encode(message);
  const std::scoped_lock lock(state_->mutex_);
  state_->voteMessages_ += std::holds_alternative<MergedVotes>(message) ? 1 : 0;
  const OutgoingPtr peer = state_->want(to);
  if (peer && payload.size() <= kLargestPacket) {
    peer->unsent += packet(payload);
    state_->write(peer);
  }
}

void Network::wake(Rank rank) {
  const std::scoped_lock lock(state_->mutex_);
  if (!state_->stopped_) {
    // If the socket's queue is full, the rank has been woken already.
    const Datagram::endpoint woken(localName(state_->outgoing_.at(rank)->contact, "wake"));
    ::sendto(state_->wakeSocket_.native_handle(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, woken.data(),
             static_cast<socklen_t>(woken.size()));
  }
}

std::shared_ptr<void> Network::shareBoard(Id lane, std::size_t bytes, const Ranks& others) {
  if (others.empty()) {
    constexpr std::align_val_t kCacheLine{64};
    return {std::memset(::operator new(bytes, kCacheLine), 0, bytes),
            [](void* memory) { ::operator delete(memory, kCacheLine); }};
  }
  const Descriptor descriptor = createSharedMemory(bytes);
  std::shared_ptr<void> memory = mapSharedMemory(descriptor, bytes);
  if (!memory) {
    throw std::system_error(errno, std::generic_category(), "checked_nccl: no shared memory");
  }
  const std::scoped_lock lock(state_->mutex_);
  for (const Rank rank : others) {
    // Connecting to a Unix socket does not wait for its owner. One that is gone is found out later.
    const Contact& contact = state_->outgoing_.at(rank)->contact;
    const Stream::endpoint endpoint = localEndpoint(contact);
    Socket socket(state_->io_, endpoint.protocol());
    Error error;
    if (!socket.connect(endpoint, error)) {
      const Hello hello{contact.token, state_->self_, lane, bytes};
      sendWithDescriptor(socket.native_handle(), bytesOf(hello), descriptor);
    }
  }
  return memory;
}

bool Network::reachable(Rank rank) const {
  const std::scoped_lock lock(state_->mutex_);
  Outgoing& peer = *state_->outgoing_.at(rank);
  int unacknowledged = 0;
  return peer.contact.host == state_->contact_.host ||
         (peer.stage == Outgoing::Stage::Open &&
          ::ioctl(peer.socket.native_handle(), SIOCOUTQ, &unacknowledged) == 0 &&
          unacknowledged == 0);
}

Network::Footprint Network::footprint() const {
  const std::scoped_lock lock(state_->mutex_);
  return {state_->voteMessages_,
          static_cast<std::size_t>(std::ranges::count_if(
              state_->outgoing_, [](auto& peer) { return peer.second->wanted; }))};
}

bool Network::flushed() const {
  const std::scoped_lock lock(state_->mutex_);
  return std::ranges::all_of(state_->outgoing_,
                             [](auto& peer) { return peer.second->unsent.empty(); });
}

void Network::stop() {
  if (!state_->thread_.joinable()) {
    return;
  }
  state_->io_.stop();
  state_->thread_.join();
  const std::scoped_lock lock(state_->mutex_);
  state_->stopped_ = true;
  std::ranges::for_each(state_->acceptors_, &Acceptor::shut);
  state_->wakeSocket_.shut();
  for (const auto& [rank, peer] : state_->outgoing_) {
    peer->socket.shut();
  }
  for (const IncomingPtr& incoming : state_->incoming_) {
    incoming->socket.shut();
  }
}

}  // namespace checked_nccl
