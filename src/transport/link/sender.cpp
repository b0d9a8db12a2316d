#include "transport/link/sender.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <boost/asio/read.hpp>

#include "core/base/check.hpp"
#include "core/base/timing.hpp"
#include "os/os.hpp"

namespace checked_nccl {

constexpr Time kLongestAttempt = std::chrono::seconds(3);

void Sender::start() {
  const std::scoped_lock lock(mutex_);
  connect();
}

void Sender::send(std::string_view payload) {
  const std::scoped_lock lock(mutex_);
  if (payload.size() > kLargestPacket) {
    context_.reportLoss(cat("a message to rank ", to_, " was not sent, since it is over ",
                            kLargestPacket, " bytes long"));
  } else if (stage_ != Stage::Closed) {
    outbox_.push(packet(payload));
    write();
  }
}

void Sender::close() {
  const std::scoped_lock lock(mutex_);
  shut(Stage::Closed);
}

bool Sender::flushed() const {
  const std::scoped_lock lock(mutex_);
  return outbox_.allAcknowledged() || stage_ == Stage::Closed;
}

bool Sender::acknowledged() {
  const std::scoped_lock lock(mutex_);
  int bytes = 0;
  return (stage_ == Stage::Open || stage_ == Stage::Greeting) &&
         ::ioctl(socket_.native_handle(), SIOCOUTQ, &bytes) == 0 && bytes == 0;
}

/// A handler that runs `step` under the lock, unless the socket has been shut in the meantime.
template <typename Step>
auto Sender::then(Step step) {
  return [self = shared_from_this(), before = socketsShut_, step](const SocketError& error,
                                                                  auto... /*bytes*/) {
    const std::scoped_lock lock(self->mutex_);
    if (self->socketsShut_ == before) {
      error ? self->fail(error) : step();
    }
  };
}

void Sender::connect() {
  attemptedAt_ = monotonicNow();
  INVARIANT(stage_ == Stage::Connecting && !socket_.is_open());
  SocketError error;
  if (socket_.open(endpoint_.protocol(), error)) {
    if (++failedOpens_ == kTicksWithoutDescriptors) {
      context_.reportLoss(
          cat("a connection to rank ", to_, " could not be opened (", error.message(), ")"));
    }
    fail(error);
    return;
  }
  failedOpens_ = 0;
  socket_.guard();
  keepAlive(socket_.native_handle());
  socket_.async_connect(endpoint_, then([this] { greet(); }));
  timer_.expires_after(kLongestAttempt);
  timer_.async_wait(then([this] {
    if (stage_ == Stage::Connecting) {
      fail(asio::error::timed_out);
    }
  }));
}

void Sender::greet() {
  hello_.count = outbox_.rewind();
  // A new socket always has room for these few bytes.
  if (::send(socket_.native_handle(), &hello_, sizeof hello_, MSG_NOSIGNAL) < 0) {
    return fail(lastSocketError());
  }
  unreached_ = {};
  stage_ = std::exchange(greeted_, true) ? Stage::Greeting : Stage::Open;
  readAcknowledgements();
  write();
}

void Sender::readAcknowledgements() {
  asio::async_read(socket_, asio::buffer(&count_, sizeof count_), then([this] {
                     if (!outbox_.acknowledge(count_)) {  // Another process has the port by now.
                       return giveUp(false);
                     }
                     breaks_ = 0;
                     stage_ = stage_ == Stage::Greeting ? Stage::Open : stage_;
                     readAcknowledgements();
                     write();
                   }));
}

void Sender::write() {
  while (stage_ == Stage::Open && outbox_.next() != nullptr) {
    const std::string_view rest = std::string_view(*outbox_.next()).substr(written_);
    const long count =
        ::send(socket_.native_handle(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (std::cmp_equal(count, rest.size())) {
      outbox_.noteTaken();
      written_ = 0;
    } else if (count >= 0) {
      written_ += static_cast<std::size_t>(count);
    } else if (errno == EAGAIN || errno == ENOBUFS || errno == ENOMEM) {
      stage_ = Stage::AwaitingRoom;
      socket_.async_wait(Socket::wait_write, then([this] {
                           stage_ = Stage::Open;
                           write();
                         }));
    } else {
      fail(lastSocketError());
    }
  }
}

void Sender::fail(const SocketError& error) {
  // A dying process may close its listener last, which then takes one more connection and breaks
  // it. The death must be known before the launcher's SIGTERM comes.
  constexpr int kBreaksOfADeath = 2;
  const bool atOnce = breaks_ < kBreaksOfADeath;
  breaks_ += atOnce ? 1 : 0;
  if (stage_ == Stage::Connecting) {  // This process may have been stopped in the attempt.
    unreached_ += std::min(monotonicNow() - attemptedAt_, kLongestAttempt) + context_.tickEvery;
  }
  if (error == asio::error::connection_refused) {
    return giveUp(false);
  }
  if (unreached_ >= kHostLimit && endpoint_.protocol().family() != AF_UNIX && failedOpens_ == 0) {
    return giveUp(true);
  }
  shut(Stage::Connecting);
  timer_.expires_after(atOnce ? Time{} : context_.tickEvery);
  timer_.async_wait(then([this] { connect(); }));
}

void Sender::giveUp(bool hostLost) {
  shut(Stage::Closed);
  outbox_ = {};
  if (hello_.carries == Hello::Carries::Messages) {
    asio::post(context_.io,
               [&context = context_, to = to_, hostLost] { context.handlers.gone(to, hostLost); });
  }
}

void Sender::shut(Stage next) {
  stage_ = next;
  socket_.shut();
  ++socketsShut_;
  written_ = 0;  // The receiver drops half a packet, so the next connection takes all of it.
}

}  // namespace checked_nccl
