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

/// The interfaces that are up, IPv4 addresses first.
std::vector<Interface> networkInterfaces();

std::string hostName();

/// The addresses that this machine's name resolves to.
std::vector<std::string> hostNameAddresses();

/// The address to listen on: that of the interface which Gloo or NCCL is set to use, in their own
/// syntax; or else the one that they would choose. `preferLoopback` says that all peers share
/// this network namespace.
std::string chooseAddress(const std::vector<Interface>& interfaces, const std::string& glooNames,
                          const std::string& ncclPattern, const std::vector<std::string>& resolved,
                          bool preferLoopback);

}  // namespace checked_nccl
