#include "transport/startup/interface_choice.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

std::vector<std::string> commaSeparated(const std::string& list) {
  std::vector<std::string> items;
  std::istringstream stream(list);
  for (std::string item; std::getline(stream, item, ',');) {
    items.push_back(item);
  }
  return items;
}

/// NCCL_SOCKET_IFNAME lists prefixes; a leading ^ excludes them, and = makes them whole names. What
/// follows a colon is a port. An empty list matches every name.
bool ncclAllows(std::string pattern, const std::string& name) {
  const bool excludes = pattern.starts_with('^');
  pattern.erase(0, excludes ? 1 : 0);
  const bool exact = pattern.starts_with('=');
  pattern.erase(0, exact ? 1 : 0);
  std::vector<std::string> items = commaSeparated(pattern);
  for (std::string& item : items) {
    item = item.substr(0, item.find(':'));
  }
  std::erase(items, "");
  return excludes != (items.empty() || std::ranges::any_of(items, [&](const std::string& item) {
                        return exact ? name == item : name.starts_with(item);
                      }));
}

}  // namespace

InterfaceChoice::Found InterfaceChoice::first(FunctionRef<bool(const Interface&)> wanted) const {
  const auto found = std::ranges::find_if(interfaces_, wanted);
  return found == interfaces_.end() ? nullptr : &*found;
}

/// Gloo fails unless every name in its list has an address.
InterfaceChoice::Found InterfaceChoice::namedForGloo() const {
  const std::vector<std::string> names = commaSeparated(settings_.glooNames);
  const auto named = [&](const std::string& name) {
    return first([&](const Interface& i) { return i.name == name; });
  };
  if (names.empty() || !carriers_.gloo) {
    return nullptr;
  }
  const Found found = named(names.front());
  const bool usable = std::ranges::all_of(names, named) && (oneNetwork_ || !found->loopback);
  return usable || !carriers_.nccl ? found : nullptr;
}

InterfaceChoice::Found InterfaceChoice::matching(const std::string& pattern) const {
  const auto allowed = [&](const Interface& i) {
    const bool ipv6 = i.address.find(':') != std::string::npos;
    return settings_.ncclFamily != (ipv6 ? "AF_INET" : "AF_INET6") && ncclAllows(pattern, i.name);
  };
  const Found outer = first([&](const Interface& i) { return !i.loopback && allowed(i); });
  return outer != nullptr ? outer : first(allowed);
}

InterfaceChoice::Found InterfaceChoice::namedForNccl() const {
  return settings_.ncclPattern.size() > 1 ? matching(settings_.ncclPattern) : nullptr;
}

InterfaceChoice::Found InterfaceChoice::ncclDefault() const {
  for (const char* pattern : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
    if (const Found found = matching(pattern)) {
      return found;
    }
  }
  return nullptr;
}

std::string InterfaceChoice::address(FunctionRef<std::vector<std::string>()> ofHostName) const {
  const auto refuse = [](const std::string& setting) {
    throw std::runtime_error(
        cat("checked_nccl: no network interface with an address matches ", printable(setting)));
  };
  // The name for a backend that the job does not have may be stale, and only serves as a hint.
  Found found = carriers_.nccl ? namedForNccl() : namedForGloo();
  if (found == nullptr && !carriers_.nccl && !settings_.glooNames.empty()) {
    refuse("GLOO_SOCKET_IFNAME=" + settings_.glooNames);
  }
  if (found == nullptr && !carriers_.gloo && settings_.ncclPattern.size() > 1) {
    refuse("NCCL_SOCKET_IFNAME=" + settings_.ncclPattern);
  }
  if (found == nullptr) {
    found = carriers_.nccl ? namedForGloo() : namedForNccl();
  }
  if (found == nullptr && oneNetwork_) {
    found = first([](const Interface& i) { return i.loopback; });
  }
  if (found == nullptr && !carriers_.nccl) {
    const std::vector<std::string> resolved = ofHostName();
    found = first([&](auto& i) { return !i.loopback && std::ranges::count(resolved, i.address); });
  }
  found = found != nullptr ? found : ncclDefault();
  if (found == nullptr) {
    refuse(carriers_.nccl ? "NCCL's defaults" : "anything; set GLOO_SOCKET_IFNAME");
  }
  return found->address;
}

bool InterfaceChoice::overridesGloo() const {
  const bool leftAlone = settings_.glooNames.empty() ? oneNetwork_ : namedForGloo() != nullptr;
  return carriers_.nccl && carriers_.gloo && !leftAlone;
}

std::string ncclVariable(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) {
    return value;
  }
  const char* named = std::getenv("NCCL_CONF_FILE");
  const char* home = std::getenv("HOME");
  const std::string own = named != nullptr && *named != '\0' ? named
                          : home != nullptr                  ? std::string(home) + "/.nccl.conf"
                                                             : "";
  // As strict as NCCL's own reader: a line that it ignores must not move the checker elsewhere.
  for (const std::string& path : {own, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(name + "=")) {
        return line.substr(name.size() + 1,
                           line.size() - name.size() - (line.ends_with('\r') ? 2 : 1));
      }
    }
  }
  return {};
}

}  // namespace checked_nccl
