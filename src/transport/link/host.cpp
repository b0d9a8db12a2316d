#include "transport/link/host.hpp"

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
#include <system_error>

#include "core/base/hash.hpp"

namespace checked_nccl {
namespace {

std::string numericAddress(const sockaddr* address) {
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> text{};
  const int failed =
      ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return failed != 0 ? "" : text.data();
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
          (entry->ifa_flags & IFF_RUNNING) != 0) {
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

}  // namespace checked_nccl
