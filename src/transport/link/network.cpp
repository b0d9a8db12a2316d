#include "transport/link/network.hpp"

#include <pthread.h>

#include <algorithm>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/datagram_protocol.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <thread>
#include <unordered_map>

#include "core/base/check.hpp"
#include "core/protocol/wire.hpp"
#include "os/os.hpp"
#include "os/threads.hpp"
#include "transport/link/host.hpp"
#include "transport/link/receiver.hpp"
#include "transport/link/sender.hpp"

namespace checked_nccl {
namespace {

using Datagram = asio::local::datagram_protocol;

/// A name in Linux's abstract namespace, which leaves no file behind.
std::string localName(const Contact& contact, std::string_view use) {
  return cat('\0', "checked_nccl/", contact.name, "/", use);
}

Stream::endpoint localEndpoint(const Contact& contact) {
  return asio::local::stream_protocol::endpoint(localName(contact, "messages"));
}

/// Makes `handler` tell `report` of an exception, in place of ending the process.
template <typename Handler, typename Report>
auto catching(Handler handler, Report report) {
  return [handler = std::move(handler), report = std::move(report)](const auto&... arguments) {
    try {
      handler(arguments...);
    } catch (const std::exception& error) {
      report(cat("the monitor thread caught an exception: ", printable(error.what())));
    }
  };
}

Network::Handlers catching(Network::Handlers given) {
  const auto lost = catching(std::move(given.lost), printLine);
  return {catching(std::move(given.message), lost), catching(std::move(given.board), lost),
          catching(std::move(given.gone), lost),    catching(std::move(given.woken), lost),
          catching(std::move(given.tick), lost),    lost,
          catching(std::move(given.asked), lost)};
}

}  // namespace

class Network::State {
 public:
  void awaitTick() {
    timer.expires_after(context.tickEvery);
    timer.async_wait([this](const SocketError&) {
      receiver.acknowledgeAll();
      context.handlers.tick();
      awaitTick();
    });
  }

  void awaitWakeUp() {
    wakeSocket.async_receive(asio::buffer(&wakeByte, 1), [this](const SocketError&, std::size_t) {
      context.handlers.woken();
      awaitWakeUp();
    });
  }

  // The rest need `mutex`.
  const Contact& contactOf(Rank rank) const {
    INVARIANT(contacts.contains(rank));
    return contacts.at(rank);
  }

  std::shared_ptr<Sender> connect(Rank rank, const Contact& to, Hello::Carries carries, Id id) {
    const Stream::endpoint endpoint =
        to.host == own.host ? localEndpoint(to)
                            : asio::ip::tcp::endpoint(asio::ip::make_address(to.address), to.port);
    auto sender =
        std::make_shared<Sender>(context, rank, endpoint, Hello{to.token, self, carries, id});
    stopped ? sender->close() : sender->start();
    return sender;
  }

  /// Null if the rank's contact is not known.
  Sender* senderTo(Rank rank) {
    if (!senders.contains(rank) && contacts.contains(rank)) {
      senders.emplace(rank,
                      connect(rank, contactOf(rank), Hello::Carries::Messages, randomNumber()));
    }
    return senders.contains(rank) ? senders.at(rank).get() : nullptr;
  }

  const Rank self;
  SocketContext context;

  std::mutex mutex;  ///< Guards the next five.
  Contact own;       ///< Only its address and port ever change.
  std::unordered_map<Rank, Contact> contacts;
  std::unordered_map<Rank, std::shared_ptr<Sender>> senders;
  Footprint footprint;
  bool stopped = false;

  Receiver receiver{context, own.token};
  Guarded<Datagram::socket> wakeSocket{context.io, Datagram::endpoint(localName(own, "wake"))};
  char wakeByte = 0;
  StatusSocket statusSocket{context, self};
  asio::steady_timer timer{context.io};
  std::thread monitor;
};

Network::Network(Rank self, std::uint64_t host, Time tickEvery, Handlers handlers)
    : state_(new State{.self = self,
                       .context = {tickEvery, catching(std::move(handlers))},
                       .own = {host,
                               randomNumber(),
                               {randomNumber(), randomNumber()},
                               {},
                               0,
                               hostName(),
                               ::getpid()}}) {
  state_->receiver.listen(localEndpoint(state_->own));
  state_->wakeSocket.guard();
  state_->statusSocket.listen(0);
  state_->awaitWakeUp();
  state_->awaitTick();
  state_->context.probe = [this](Rank rank) { watch(rank); };
  state_->monitor = startThread("checked_monitor", [&context = state_->context] {
    while (!context.io.stopped()) {
      catching([&] { context.io.run(); }, context.handlers.lost)();
    }
  });
}

Network::~Network() { stop(); }

Contact Network::contact() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->own;
}

void Network::listenOnTcp(const std::string& address) {
  const std::scoped_lock lock(state_->mutex);
  if (state_->own.address.empty()) {
    asio::ip::tcp::endpoint endpoint(asio::ip::make_address(address), 0);
    const Stream::endpoint bound = state_->receiver.listen(endpoint);
    std::memcpy(endpoint.data(), bound.data(), endpoint.size());
    state_->own.address = address;
    state_->own.port = endpoint.port();
  }
}

void Network::nameJob(std::uint64_t job) {
  asio::post(state_->context.io, [&socket = state_->statusSocket, job] { socket.listen(job); });
}

bool Network::add(Rank rank, const Contact& contact) {
  const std::scoped_lock lock(state_->mutex);
  const bool known = std::exchange(state_->contacts[rank], contact).name == contact.name;
  if (!known && state_->senders.contains(rank)) {
    state_->senders.extract(rank).mapped()->close();
  }
  return !known;
}

std::uint64_t Network::hostOf(Rank rank) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->contactOf(rank).host;
}

std::optional<Process> Network::processOf(Rank rank) const {
  const std::scoped_lock lock(state_->mutex);
  const auto found = state_->contacts.find(rank);
  return found == state_->contacts.end()
             ? std::nullopt
             : std::optional(Process{rank, found->second.hostName, found->second.pid});
}

void Network::watch(Rank rank) {
  const std::scoped_lock lock(state_->mutex);
  state_->senderTo(rank);
}

void Network::send(Rank to, const Message& message) {
  const std::string payload = encode(message);
  const std::scoped_lock lock(state_->mutex);
  state_->footprint.voteMessages += std::holds_alternative<MergedVotes>(message) ? 1 : 0;
  if (Sender* sender = state_->senderTo(to)) {
    sender->send(payload);
  } else {
    state_->context.reportLoss(
        cat("a message to rank ", to, " was not sent, since the rank's address is not known"));
  }
}

void Network::wake(Rank rank) {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->stopped) {
    // If the socket's queue is full, the rank has been woken already.
    const Datagram::endpoint woken(localName(state_->contactOf(rank), "wake"));
    ::sendto(state_->wakeSocket.native_handle(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, woken.data(),
             static_cast<socklen_t>(woken.size()));
  }
}

std::shared_ptr<void> Network::shareBoard(Id lane, std::size_t bytes, const Ranks& others) {
  const Descriptor descriptor = others.empty() ? Descriptor() : createSharedMemory(bytes);
  std::shared_ptr<void> memory = descriptor ? mapSharedMemory(descriptor, bytes) : nullptr;
  const auto report = [&](const SocketError& error, const std::string& what) {
    state_->context.reportLoss(
        cat("a group's shared memory could not be ", what, " (", error.message(), ")"));
  };
  if (!memory) {
    if (!others.empty()) {
      report(lastSocketError(), "made");
    }
    constexpr std::align_val_t kCacheLine{64};
    return {std::memset(::operator new(bytes, kCacheLine), 0, bytes),
            [](void* unshared) { ::operator delete(unshared, kCacheLine); }};
  }
  const std::scoped_lock lock(state_->mutex);
  for (const Rank rank : others) {
    // Connecting to a Unix socket does not wait for its owner. One that is gone is found out later.
    const Contact& contact = state_->contactOf(rank);
    const Hello hello{contact.token, state_->self, Hello::Carries::Board, lane, bytes};
    Socket socket(state_->context.io);
    SocketError error;
    if (!socket.connect(localEndpoint(contact), error) &&
        !sendWithDescriptor(socket.native_handle(), bytesOf(hello), descriptor)) {
      error = lastSocketError();
    }
    if (error && error != asio::error::connection_refused && error != asio::error::broken_pipe &&
        error != asio::error::connection_reset) {
      report(error, cat("sent to rank ", rank));
    }
  }
  return memory;
}

std::function<bool()> Network::deliver(Rank rank, const Contact& contact, Id key,
                                       std::string_view bytes) {
  const std::scoped_lock lock(state_->mutex);
  state_->footprint.deliveredBytes += bytes.size();
  const auto sender = state_->connect(rank, contact, Hello::Carries::Delivery, key);
  const std::shared_ptr<Sender> closing(sender.get(), [sender](Sender*) { sender->close(); });
  sender->send(bytes);
  return [closing] { return closing->flushed(); };
}

std::optional<std::string> Network::takeDelivery(Id key) {
  return state_->receiver.takeDelivery(key);
}

bool Network::reachable(Rank rank) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->contactOf(rank).host == state_->own.host ||
         (state_->senders.contains(rank) && state_->senders.at(rank)->acknowledged());
}

Network::Footprint Network::footprint() const {
  const std::scoped_lock lock(state_->mutex);
  state_->footprint.connections = state_->senders.size();
  return state_->footprint;
}

bool Network::flushed() const {
  const std::scoped_lock lock(state_->mutex);
  return std::ranges::all_of(state_->senders, [](auto& entry) { return entry.second->flushed(); });
}

void Network::stop() {
  if (!state_->monitor.joinable()) {
    return;
  }
  state_->context.io.stop();
  state_->monitor.join();
  const std::scoped_lock lock(state_->mutex);
  state_->stopped = true;
  state_->receiver.close();
  state_->wakeSocket.shut();
  state_->statusSocket.close();
  for (const auto& [rank, sender] : state_->senders) {
    sender->close();
  }
}

}  // namespace checked_nccl
