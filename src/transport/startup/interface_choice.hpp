#pragma once

#include <string>
#include <vector>

#include "core/base/types.hpp"
#include "transport/link/host.hpp"

namespace checked_nccl {

/// The backends that carry a job's data.
struct Carriers {
  bool nccl = false;
  bool gloo = true;  ///< Or any other but NCCL.
};

struct InterfaceSettings {
  std::string glooNames;    ///< GLOO_SOCKET_IFNAME
  std::string ncclPattern;  ///< NCCL_SOCKET_IFNAME
  std::string ncclFamily;   ///< NCCL_SOCKET_FAMILY
};

/// Chooses among a host's interfaces as the job's backends do, since those are known to get
/// through.
class InterfaceChoice {
 public:
  /// `oneNetwork` says that all peers share this network namespace.
  InterfaceChoice(std::vector<Interface> interfaces, InterfaceSettings settings, Carriers carriers,
                  bool oneNetwork)
      : interfaces_(std::move(interfaces)),
        settings_(std::move(settings)),
        carriers_(carriers),
        oneNetwork_(oneNetwork) {}

  /// The address to listen on. `ofHostName` gives those that the host's name resolves to, and is
  /// asked only where Gloo would go by them. Throws if there is none.
  std::string address(FunctionRef<std::vector<std::string>()> ofHostName) const;

  /// Whether Gloo must be given that address, since beside NCCL its own choice is not to be
  /// trusted.
  bool overridesGloo() const;

 private:
  using Found = const Interface*;

  Found first(FunctionRef<bool(const Interface&)> wanted) const;
  Found namedForGloo() const;
  Found matching(const std::string& pattern) const;
  Found namedForNccl() const;
  Found ncclDefault() const;

  std::vector<Interface> interfaces_;
  InterfaceSettings settings_;
  Carriers carriers_;
  bool oneNetwork_;
};

/// What NCCL takes this variable to be: from the environment, else from NCCL_CONF_FILE or
/// ~/.nccl.conf, else from /etc/nccl.conf. Empty if none has it.
std::string ncclVariable(const std::string& name);

}  // namespace checked_nccl
