#pragma once

#include <cstdint>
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

}  // namespace checked_nccl
