// Stands in for src/transport.

#include "core/matching/board.hpp"
#include "simulation/world.hpp"
#include "transport/link/host.hpp"
#include "transport/startup/interface_choice.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {
namespace {

test::World& world() { return test::World::current(); }
Time soon() { return world().scheduler.now() + world().scheduler.delay(); }

void tickFrom(Rank rank, Time when, Time every) {
  world().handle(rank, when, [=](const Network::Handlers& handlers) {
    handlers.tick();
    tickFrom(rank, when + every, every);
  });
}

}  // namespace

class Network::State {
 public:
  Rank self;
  Handlers handlers;
};

Network::Network(Rank self, std::uint64_t /*host*/, Time tickEvery, Handlers handlers)
    : state_(std::make_unique<State>(State{self, std::move(handlers)})) {
  world().at(self).handlers = world().at(self).network = &state_->handlers;
  tickFrom(self, soon(), tickEvery);
}

Network::~Network() { stop(); }

void Network::stop() {
  world().closeSockets(state_->self);
  world().at(state_->self).network = nullptr;
}

std::uint64_t Network::hostOf(Rank rank) const { return world().hostOf(rank); }
std::optional<Process> Network::processOf(Rank rank) const {
  return Process{rank, hostName(), rank};
}
void Network::nameJob(std::uint64_t /*job*/) {}
void Network::watch(Rank rank) { world().link(state_->self, rank); }
void Network::send(Rank to, const Message& message) { world().send(state_->self, to, message); }
bool Network::reachable(Rank rank) const { return world().controlConnected(state_->self, rank); }
bool Network::flushed() const { return world().flushed(state_->self); }

void Network::wake(Rank rank) {
  world().countMessage(state_->self);
  world().handle(rank, soon(), [](const Handlers& handlers) { handlers.woken(); });
}

std::shared_ptr<void> Network::shareBoard(Id lane, std::size_t bytes, const Ranks& others) {
  const auto rows = std::make_shared<std::vector<Board::Line>>(bytes / sizeof(Board::Line));
  std::shared_ptr<void> memory(rows, rows->data());
  for (const Rank other : others) {
    world().handle(other, soon(),
                   [=](const Handlers& handlers) { handlers.board(lane, memory, bytes); });
  }
  return memory;
}

Rendezvous meet(Store& /*store*/, const RendezvousRequest& request, Network* /*network*/) {
  return {.id = 1, .newcomers = request.members};
}

std::uint64_t randomNumber() { return world().scheduler.random(); }
std::uint64_t networkIdentity() { return 0; }
std::uint64_t hostIdentity(std::uint64_t /*network*/, const std::string& /*label*/) { return 0; }
std::string hostName() { return "simulated"; }
std::string ncclVariable(const std::string& /*name*/) { return {}; }

}  // namespace checked_nccl
