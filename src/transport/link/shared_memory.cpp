#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <utility>

#include "transport/link/host.hpp"

namespace checked_nccl {
namespace {

/// A message with room for one descriptor.
struct Envelope {
  Envelope(void* data, std::size_t size) : bytes{data, size} {
    header.msg_iov = &bytes;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec bytes;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor createSharedMemory(std::size_t bytes) {
  Descriptor memory(::memfd_create("checked_nccl", MFD_CLOEXEC));
  if (memory && (::fchmod(memory.get(), S_IRUSR | S_IWUSR) != 0 ||
                 ::ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0)) {
    memory.reset();
  }
  return memory;
}

std::shared_ptr<void> mapSharedMemory(const Descriptor& memory, std::size_t bytes) {
  struct stat status{};
  if (::fstat(memory.get(), &status) != 0 || std::cmp_not_equal(status.st_size, bytes)) {
    return nullptr;
  }
  void* address = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (address == MAP_FAILED) {
    return nullptr;
  }
  ::madvise(address, bytes, MADV_DONTFORK);
  return {address, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
}

bool sendWithDescriptor(int socket, std::span<const char> bytes, const Descriptor& attached) {
  Envelope envelope(const_cast<char*>(bytes.data()), bytes.size());
  cmsghdr* part = CMSG_FIRSTHDR(&envelope.header);
  part->cmsg_level = SOL_SOCKET;
  part->cmsg_type = SCM_RIGHTS;
  part->cmsg_len = CMSG_LEN(sizeof(int));
  const int value = attached.get();
  std::memcpy(CMSG_DATA(part), &value, sizeof value);
  return std::cmp_equal(::sendmsg(socket, &envelope.header, MSG_NOSIGNAL), bytes.size());
}

long receiveWithDescriptor(int socket, std::span<char> bytes, Descriptor& attached) {
  Envelope envelope(bytes.data(), bytes.size());
  const long count = ::recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  cmsghdr* part = count > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
  if (part != nullptr && part->cmsg_level == SOL_SOCKET && part->cmsg_type == SCM_RIGHTS &&
      part->cmsg_len == CMSG_LEN(sizeof(int))) {
    int value = -1;
    std::memcpy(&value, CMSG_DATA(part), sizeof value);
    attached.reset(value);
  }
  return count;
}

}  // namespace checked_nccl
