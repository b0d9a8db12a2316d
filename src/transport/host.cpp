#include "transport/host.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "core/hash.hpp"
#include "core/text.hpp"
#include "transport/shared_memory.hpp"

namespace checked_nccl {
namespace {

std::string numericAddress(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  const int failed =
      ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return failed != 0 ? "" : text.data();
}

std::vector<std::string> commaSeparated(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    items.push_back(item);
  }
  return items;
}

/// NCCL_SOCKET_IFNAME lists prefixes; a leading ^ excludes them, and = makes them whole names.
bool ncclAllows(std::string pattern, const std::string& name) {
  const bool excludes = pattern.starts_with('^');
  pattern.erase(0, excludes ? 1 : 0);
  const bool exact = pattern.starts_with('=');
  pattern.erase(0, exact ? 1 : 0);
  return excludes != std::ranges::any_of(commaSeparated(pattern), [&](const std::string& item) {
           return exact ? name == item : name.starts_with(item);
         });
}

}  // namespace

std::uint64_t randomNumber() {
  std::uint64_t value = 0;
  if (::getentropy(&value, sizeof value) != 0) {
    throw std::system_error(errno, std::generic_category(), "checked_nccl: getentropy");
  }
  return value;
}

std::uint64_t networkIdentity() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  struct stat network{};
  if (boot.empty() || ::stat("/proc/thread-self/ns/net", &network) != 0) {
    return randomNumber();
  }
  // Machines restored from one snapshot share a boot id, but not their addresses.
  Hasher hasher;
  for (const Interface& interface : networkInterfaces()) {
    hasher.add(interface.address);
  }
  return hasher.add(boot).add(network.st_ino).finish();
}

std::uint64_t hostIdentity(std::uint64_t network, const std::string& label) {
  constexpr std::size_t kProbeBytes = 4096;
  return mapSharedMemory(createSharedMemory(kProbeBytes), kProbeBytes)
             ? hashOf(network, ::geteuid(), label)
             : randomNumber();
}

std::vector<Interface> networkInterfaces() {
  std::vector<Interface> interfaces;
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) {
    return interfaces;
  }
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == family &&
          (entry->ifa_flags & IFF_UP) != 0) {
        interfaces.push_back({entry->ifa_name, numericAddress(entry->ifa_addr),
                              (entry->ifa_flags & IFF_LOOPBACK) != 0});
      }
    }
  }
  ::freeifaddrs(list);
  // A link-local address, which carries a "%scope", means something else on each machine.
  std::stable_partition(interfaces.begin(), interfaces.end(), [](const Interface& i) {
    return i.address.find('%') == std::string::npos;
  });
  return interfaces;
}

std::string hostName() {
  std::array<char, NI_MAXHOST> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> hostNameAddresses() {
  std::vector<std::string> addresses;
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (::getaddrinfo(hostName().c_str(), nullptr, &hints, &list) == 0) {
    for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
      addresses.push_back(numericAddress(entry->ai_addr));
    }
    ::freeaddrinfo(list);
  }
  return addresses;
}

std::string chooseAddress(const std::vector<Interface>& interfaces, const std::string& glooNames,
                          const std::string& ncclPattern, const std::vector<std::string>& resolved,
                          bool preferLoopback) {
  const auto first = [&](auto wanted) {
    const auto found = std::ranges::find_if(interfaces, wanted);
    return found == interfaces.end() ? std::string() : found->address;
  };
  const auto required = [](std::string address, const std::string& setting) {
    if (address.empty()) {
      throw std::runtime_error(
          cat("checked_nccl: no network interface with an address matches ", printable(setting)));
    }
    return address;
  };
  if (!glooNames.empty()) {
    const std::string name = glooNames.substr(0, glooNames.find(','));
    return required(first([&](auto& i) { return i.name == name; }),
                    "GLOO_SOCKET_IFNAME=" + glooNames);
  }
  if (!ncclPattern.empty()) {
    const std::string outer =
        first([&](auto& i) { return !i.loopback && ncclAllows(ncclPattern, i.name); });
    return required(
        outer.empty() ? first([&](auto& i) { return ncclAllows(ncclPattern, i.name); }) : outer,
        "NCCL_SOCKET_IFNAME=" + ncclPattern);
  }
  const std::string loopback = first([](auto& i) { return i.loopback; });
  for (const std::string& address :
       {preferLoopback ? loopback : "",
        first([&](auto& i) { return !i.loopback && std::ranges::count(resolved, i.address) != 0; }),
        first([](auto& i) { return !i.loopback && !i.name.starts_with("docker"); })}) {
    if (!address.empty()) {
      return address;
    }
  }
  return required(loopback, "anything; set GLOO_SOCKET_IFNAME");
}

}  // namespace checked_nccl
