#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/diagnosis/diagnosis.hpp"
#include "transport/link/network.hpp"
#include "transport/startup/interface_choice.hpp"

namespace checked_nccl {

/// The part of a c10d Store that is needed to meet.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;

  /// The values of all the keys, or nothing if any is absent. Does not wait.
  virtual std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) = 0;

  /// Adds 1 to a counter, and returns the sum.
  virtual std::int64_t count(const std::string& key) = 0;

  /// Sets the key unless it is set, and returns what it then holds.
  virtual std::string claim(const std::string& key, const std::string& value) = 0;
};

/// For a rendezvous that the members can do without, since some may run without the checker.
struct OptOut {
  Time maxWait{};   ///< For the others to come.
  std::string key;  ///< Set by a member that has given up, so that no other waits for it.
};

/// Thrown under an `OptOut`. No member can finish a rendezvous that one has left.
struct NotAllCame : std::runtime_error {
  using runtime_error::runtime_error;
};

struct RendezvousRequest {
  Ranks members;
  Rank self = 0;
  std::map<std::string, std::string> shared;  ///< Settings that must be equal on all, by name.
  InterfaceSettings interfaces;
  Carriers carriers;
  Time stall{};  ///< After this long, a notice says who is awaited.
  Time timeout{};
  std::function<void()> checkInterrupt;  ///< Called while waiting, and may throw.
  std::optional<Startup> startup;  ///< Present if the members are a whole job, ranks 0 and up.
  std::optional<OptOut> optOut;
  std::function<void(Finding)> announce = [](const Finding&) {};
};

struct Rendezvous {
  std::uint64_t id = 0;     ///< The same on every member, and new each time.
  Ranks newcomers;          ///< The members that the network did not know under their contacts.
  std::string glooAddress;  ///< Where Gloo is to listen. Empty if that is left to it.
};

/// A hash of the sources that this was built from. cmake/build_identity.cmake defines it.
const char* buildIdentity();

/// Gives `network` the contacts, and checks that the members' builds and settings agree. If they
/// are on several hosts, `network` starts to listen on TCP. With checking off, `network` is null
/// and only the settings are compared.
///
/// Keys left in the store by an earlier job, as torchrun's are after a restart, do no harm.
/// Throws StartupFailure if a job cannot form.
Rendezvous meet(Store& store, const RendezvousRequest& request, Network* network);

}  // namespace checked_nccl
