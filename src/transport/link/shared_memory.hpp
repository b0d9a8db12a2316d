#pragma once

// Shared memory is a memfd, handed from process to process over a Unix socket. It has no name, so
// no other user can open it, /dev/shm plays no part, and nothing is left after a SIGKILL.

#include <boost/scope/unique_fd.hpp>
#include <cstddef>
#include <memory>
#include <span>

namespace checked_nccl {

using Descriptor = boost::scope::unique_fd;

/// Returns an invalid descriptor where the system does not allow it.
Descriptor createSharedMemory(std::size_t bytes);

/// Returns null unless `memory` is `bytes` long and can be mapped.
std::shared_ptr<void> mapSharedMemory(const Descriptor& memory, std::size_t bytes);

bool sendWithDescriptor(int socket, std::span<const char> bytes, const Descriptor& attached);

/// Like a non-blocking `recv`, but also takes a descriptor that comes with the bytes.
long receiveWithDescriptor(int socket, std::span<char> bytes, Descriptor& attached);

}  // namespace checked_nccl
