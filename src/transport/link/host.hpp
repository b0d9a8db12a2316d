#pragma once

#include <boost/scope/unique_fd.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace checked_nccl {

/// From the system's secure generator.
std::uint64_t randomNumber();

/// Equal for processes in one network namespace of one running kernel.
std::uint64_t networkIdentity();

/// Equal for processes that can hand each other memory: those with the same `network`, user and
/// `label`. Unique where memory cannot be shared.
std::uint64_t hostIdentity(std::uint64_t network, const std::string& label);

struct Interface {
  std::string name;
  std::string address;
  bool loopback = false;
};

/// The interfaces that are up and plugged in, IPv4 addresses first.
std::vector<Interface> networkInterfaces();

std::string hostName();

/// The addresses that this machine's name resolves to.
std::vector<std::string> hostNameAddresses();

// Shared memory is a memfd, handed from process to process over a Unix socket. It has no name, so
// no other user can open it, /dev/shm plays no part, and nothing is left after a SIGKILL.

using Descriptor = boost::scope::unique_fd;

/// Returns an invalid descriptor where the system does not allow it.
Descriptor createSharedMemory(std::size_t bytes);

/// Returns null unless `memory` is `bytes` long and can be mapped.
std::shared_ptr<void> mapSharedMemory(const Descriptor& memory, std::size_t bytes);

bool sendWithDescriptor(int socket, std::span<const char> bytes, const Descriptor& attached);

/// Like a non-blocking `recv`, but also takes a descriptor that comes with the bytes.
long receiveWithDescriptor(int socket, std::span<char> bytes, Descriptor& attached);

}  // namespace checked_nccl
