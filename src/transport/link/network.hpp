#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/protocol/messages.hpp"
#include "transport/link/packets.hpp"

namespace checked_nccl {

/// How to reach a rank.
struct Contact {
  std::uint64_t host = 0;
  std::uint64_t name = 0;  ///< Of its Unix sockets, for ranks on the same host.
  Token token{};
  std::string address;  ///< For the others. Empty while it does not listen on TCP.
  std::uint16_t port = 0;
  std::string hostName;  ///< This and `pid` are only shown.
  std::int64_t pid = 0;
};

/// This rank's connections, and the monitor thread that serves them.
///
/// Each direction between two ranks has a connection of its own, made on first use, and again
/// if it breaks. All methods are thread-safe.
class Network {
 public:
  /// Gives `checked-nccl status` its answer, which may block. Dropping it ends the connection.
  using Visitor = std::function<void(std::string_view)>;

  /// Called on the monitor thread, with no lock of the Network's held.
  struct Handlers {
    std::function<void(Rank, const Message&)> message;
    std::function<void(Id, std::shared_ptr<void>, std::size_t)> board;
    /// The process has ended, or else its host has not answered for `kHostLimit`.
    std::function<void(Rank, bool hostLost)> gone;
    std::function<void()> woken;
    std::function<void()> tick;
    /// A message or a board is lost, or a handler has thrown. The text says which, and why.
    std::function<void(const std::string&)> lost;
    std::function<void(const Visitor&)> asked = [](const Visitor&) {};
  };

  Network(Rank self, std::uint64_t host, Time tickEvery, Handlers handlers);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  Contact contact() const;
  void listenOnTcp(const std::string& address);

  /// Lets `checked-nccl status` see which ranks belong together.
  void nameJob(std::uint64_t job);

  /// Returns false if the rank was known under the same contact.
  bool add(Rank rank, const Contact& contact);
  std::uint64_t hostOf(Rank rank) const;

  /// Nothing for a rank that this one has not met.
  std::optional<Process> processOf(Rank rank) const;

  /// Connects ahead of any message, so that the rank's death is noticed at once.
  void watch(Rank rank);

  /// Never blocks.
  void send(Rank to, const Message& message);
  void wake(Rank rank);
  std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others);

  /// For a rendezvous: sends bytes over a connection of their own, whose end is no news. The result
  /// tells whether they have arrived. It holds that connection, and must not outlive the Network.
  std::function<bool()> deliver(Rank rank, const Contact& contact, Id key, std::string_view bytes);
  /// Takes what another rank has delivered under `key`, if that has arrived.
  std::optional<std::string> takeDelivery(Id key);

  bool reachable(Rank rank) const;

  /// What this rank has asked of the network, for comparing real jobs with the simulation.
  struct Footprint {
    std::size_t voteMessages = 0;
    std::size_t connections = 0;
    std::size_t deliveredBytes = 0;
  };
  Footprint footprint() const;

  /// Whether all that was sent has been handled, or its receiver is gone.
  bool flushed() const;

  /// Ends the monitor thread and closes every socket. Not to be called by a handler.
  void stop();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace checked_nccl
