#include <sys/socket.h>
#include <unistd.h>

#include <boost/asio/local/stream_protocol.hpp>

#include "core/base/text.hpp"
#include "transport/link/host.hpp"
#include "transport/link/receiver.hpp"

namespace checked_nccl {
namespace {

void sendAll(int descriptor, std::string_view text, int flags) {
  while (!text.empty()) {
    const long count = ::send(descriptor, text.data(), text.size(), flags | MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) {
      return;
    }
    text.remove_prefix(static_cast<std::size_t>(std::max(count, 0L)));
  }
}

}  // namespace

void StatusSocket::listen(std::uint64_t job) {
  const Stream::endpoint endpoint = asio::local::stream_protocol::endpoint(cat(
      '\0', "checked_nccl/status/", ::geteuid(), "/", hex(job), "/", self_, "/", randomNumber()));
  acceptor_.shut();
  acceptor_.open(endpoint.protocol());
  acceptor_.guard();
  acceptor_.bind(endpoint);
  acceptor_.listen();
  acceptor_.non_blocking(true);
  awaitVisitor();
}

void StatusSocket::awaitVisitor() {
  acceptor_.async_wait(Acceptor::wait_read, [this](const SocketError& closed) {
    if (closed) {
      return;
    }
    if (const int visitor = ::accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
        visitor >= 0) {
      awaitVisitor();
      return receive(visitor);
    }
    retry_.expires_after(context_.tickEvery);  // There may be no descriptor to spare.
    retry_.async_wait([this](const SocketError&) { awaitVisitor(); });
  });
}

void StatusSocket::receive(int descriptor) {
  guardDescriptor(descriptor);
  const std::shared_ptr<void> open(nullptr, [descriptor](void*) {
    releaseDescriptor(descriptor);
    ::close(descriptor);
  });
  ucred visitor{};
  socklen_t size = sizeof visitor;
  if (::getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &visitor, &size) != 0 ||
      visitor.uid != ::geteuid()) {
    return sendAll(descriptor, R"({"error":"a job answers only the user that runs it"})",
                   MSG_DONTWAIT);
  }
  const timeval maxWait{.tv_sec = 2};
  ::setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &maxWait, sizeof maxWait);
  context_.handlers.asked(
      [descriptor, open](std::string_view answer) { sendAll(descriptor, answer, 0); });
}

}  // namespace checked_nccl
