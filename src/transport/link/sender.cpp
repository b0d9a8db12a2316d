#include "transport/link/sender.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <boost/asio/ip/tcp.hpp>

#include "core/base/check.hpp"

namespace checked_nccl {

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
    unsent_.push_back(packet(payload));
    write();
  }
}

void Sender::close() {
  const std::scoped_lock lock(mutex_);
  shut(Stage::Closed);
}

bool Sender::flushed() const {
  const std::scoped_lock lock(mutex_);
  return unsent_.empty() || stage_ == Stage::Closed;
}

bool Sender::acknowledged() {
  const std::scoped_lock lock(mutex_);
  int bytes = 0;
  return stage_ == Stage::Open && ::ioctl(socket_.native_handle(), SIOCOUTQ, &bytes) == 0 &&
         bytes == 0;
}

/// A handler that runs `step` under the lock, unless the socket has been shut in the meantime.
template <typename Step>
auto Sender::then(Step step) {
  return [self = shared_from_this(), before = socketsShut_, step](const SocketError& error) {
    const std::scoped_lock lock(self->mutex_);
    if (self->socketsShut_ == before) {
      error ? self->fail(error) : step();
    }
  };
}

void Sender::connect() {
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
  std::ignore = socket_.set_option(asio::ip::tcp::no_delay(true), error);
  auto greet = then([this] {
    // A new socket always has room for these few bytes.
    if (::send(socket_.native_handle(), &hello_, sizeof hello_, MSG_NOSIGNAL) < 0) {
      fail(lastSocketError());
      return;
    }
    stage_ = Stage::Open;
    awaitEnd();
    write();
  });
  socket_.async_connect(endpoint_, std::move(greet));
}

/// The kernel tells why a connection ended only once, and after that any end looks like a death.
/// So the read is made under the lock, where no write can come between it and `fail`.
void Sender::awaitEnd() {
  socket_.async_wait(Socket::wait_read, then([this] {
                       char neverSent = 0;
                       if (::recv(socket_.native_handle(), &neverSent, 1, MSG_DONTWAIT) >= 0) {
                         fail(asio::error::eof);
                       } else {
                         errno == EAGAIN ? awaitEnd() : fail(lastSocketError());
                       }
                     }));
}

void Sender::write() {
  while (stage_ == Stage::Open && !unsent_.empty()) {
    const std::string_view rest = std::string_view(unsent_.front()).substr(written_);
    const long count =
        ::send(socket_.native_handle(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (std::cmp_equal(count, rest.size())) {
      unsent_.pop_front();
      written_ = 0;
      ++hello_.count;
    } else if (count >= 0) {
      written_ += static_cast<std::size_t>(count);
    } else if (errno == EAGAIN || errno == ENOBUFS || errno == ENOMEM) {
      // The connection is sound, and closing it would look like a death.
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
  shut(meansGone(error) ? Stage::Closed : Stage::Connecting);
  if (stage_ == Stage::Connecting) {
    retry_.expires_after(context_.tickEvery);
    retry_.async_wait(then([this] { connect(); }));
  } else if (hello_.carries == Hello::Carries::Messages) {
    asio::post(context_.io, [&context = context_, to = to_] { context.handlers.gone(to); });
  }
}

void Sender::shut(Stage next) {
  stage_ = next;
  socket_.shut();
  ++socketsShut_;
  written_ = 0;  // The receiver drops half a packet, so the next connection takes all of it.
}

}  // namespace checked_nccl
