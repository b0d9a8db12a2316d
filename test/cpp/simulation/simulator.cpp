#include "simulation/simulator.hpp"

#include <algorithm>
#include <deque>
#include <set>
#include <tuple>

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

class World;

/// Does for a Node what the runtime does, and plays the program and the inner backend as well.
class Process final : public Environment {
 public:
  enum class Life : std::uint8_t {
    Running,
    Stopped,
    ReadyToAbort,
    Draining,
    SayingFarewell,
    Frozen,
    Gone
  };

  Process(World& world, Rank rank) : world_(world), rank_(rank), node_(*this, rank, {}) {}

  void start();
  void resume();
  void tick();
  void complete(const CallId& callId);
  bool awake() const { return life_ != Life::Frozen && life_ != Life::Gone; }
  Life life() const { return life_; }
  Node& node() { return node_; }
  void connect(Rank other);

  void send(Rank to, const Message& message) override;
  void wake(Rank rank) override;
  std::shared_ptr<void> shareBoard(Id lane, std::size_t bytes, const Ranks& others) override;
  std::uint64_t hostOf(Rank rank) override;
  bool reachable(Rank rank) override;
  void matched(const CallId& callId, Rank sender) override;
  void cleared(const CallId& callId) override;
  void ended(const CallId& callId, const ReportPtr& report) override;
  void failed(Id /*lane*/, const ReportPtr& /*report*/) override {}
  void connectBackend(Id lane) override;
  void publish(const ReportPtr& /*report*/, bool /*author*/) override {}
  void notice(const std::string& /*text*/) override {}
  std::optional<ThreadSample> sampleThreads() override { return ThreadSample{{{.main = true}}}; }
  void complete(Status& /*status*/) override {}
  std::uint64_t random() override;

 private:
  void succeed(const CallId& callId);
  bool perform(const Step& step);
  bool await(const CallId& callId);
  void raise(const ReportPtr& report);
  void markReadyToAbort();
  void abortIfAllowed();
  void leave(std::optional<Raised> raised);
  void continueLeaving();
  void vanish();

  World& world_;
  Rank rank_;
  Node node_;
  Life life_ = Life::Running;
  std::size_t next_ = 0;
  std::optional<CallId> posted_;  ///< The current step's call, once it has been made.
  std::optional<CallId> touched_;
  std::optional<std::uint64_t> wait_;
  std::deque<CallId> unwaited_;
  std::map<CallId, CallPtr> calls_;
  std::map<CallId, ReportPtr> results_;
  std::vector<Id> lanes_;
  std::set<Id> braced_;
  std::set<Rank> connected_;  ///< The ranks that will notice its end.
  std::set<Rank> addressed_;
  std::size_t voteMessages_ = 0;
  std::optional<Time> wakeAt_;
  Time deadline_ = kForever;
  bool inError_ = false;
};

class World {
 public:
  World(const Scenario& given, std::uint64_t seed, Tap observer)
      : scenario(given), generator(seed), tap(std::move(observer)) {
    for (std::size_t rank = 0; rank < scenario.hosts.size(); ++rank) {
      processes.emplace_back(*this, static_cast<Rank>(rank));
    }
  }

  Process& at(Rank rank) { return processes[static_cast<std::size_t>(rank)]; }
  std::uint64_t hostOf(Rank rank) const { return scenario.hosts[static_cast<std::size_t>(rank)]; }
  bool linked(Rank a, Rank b) const { return (hostOf(a) == cutOff) == (hostOf(b) == cutOff); }
  Time upTo(Time most) {
    return Time(static_cast<long>(generator() % static_cast<std::uint64_t>(most.count() + 1)));
  }
  Time delay() {
    return scenario.hop != Time{} ? scenario.hop
                                  : upTo(generator() % 8 == 0 ? scenario.longestDelay : 100us);
  }

  /// Runs `action` on a rank later, unless it is frozen or gone by then.
  void post(Rank rank, Time when, std::function<void(Process&)> action) {
    events_.emplace(when, std::pair(rank, std::move(action)));
  }

  /// The same, in order with all else on the connection, and unless the link has been cut.
  void deliver(Rank from, Rank to, std::function<void(Process&)> action) {
    Time& last = lastDelivery_[{from, to}];
    last = std::max(last, now + delay());
    post(to, last, [this, from, to, action = std::move(action)](Process& process) {
      if (linked(from, to)) {
        action(process);
      }
    });
  }

  void launchCollective(Rank rank, const CallId& callId) {
    const Ranks& members = scenario.groups[callId.lane - 1];
    const std::map<Rank, CallPtr>& calls = made[callId];
    std::vector<std::pair<Rank, CallId>>& parties = running_[{callId.lane, callId.number, 0, 0}];
    const Call& own = *calls.at(rank);
    const bool alike = !parties.empty() || std::ranges::all_of(calls, [&](const auto& entry) {
      return entry.second->op == own.op && entry.second->tensors == own.tensors;
    });
    outcome.lastMatch = now;
    if (calls.size() != members.size() || !alike) {
      outcome.violations.push_back(cat("rank ", rank, " launched a call that was not agreed"));
    }
    parties.emplace_back(rank, callId);
    finishIfAll(parties, members.size());
  }

  void launchTransfer(Rank rank, const CallId& callId, const CallPtr& call, Rank sender) {
    const Rank receiver = call->op == Op::Send ? call->peer : rank;
    // Every message of a generated program has a tag of its own.
    auto& parties = running_[{callId.lane, static_cast<Seq>(call->tag), sender + 1, receiver + 1}];
    parties.emplace_back(rank, callId);
    if (sizes_.emplace(call->tag, call->tensors).first->second != call->tensors) {
      outcome.violations.push_back(cat("rank ", rank, " launched a message that does not fit"));
    }
    finishIfAll(parties, 2);
  }

  Outcome run() {
    for (std::size_t rank = 0; rank < processes.size(); ++rank) {
      post(static_cast<Rank>(rank), delay(), &Process::start);
    }
    while (!events_.empty() && now < 20 * scenario.timeout) {
      if (scenario.untilRaised && outcome.raisers + stopped == processes.size()) {
        return outcome;
      }
      auto event = events_.extract(events_.begin());
      now = event.key();
      if (Process& process = at(event.mapped().first); process.awake()) {
        event.mapped().second(process);
        process.resume();
      }
    }
    if (std::ranges::any_of(processes, &Process::awake)) {
      outcome.violations.emplace_back("the job does not end");
    }
    return outcome;
  }

  const Scenario& scenario;
  std::mt19937_64 generator;
  Tap tap;
  Time now{};
  std::optional<std::uint64_t> cutOff;
  std::optional<CallId> spoilt;
  std::map<CallId, std::map<Rank, CallPtr>> made;
  Outcome outcome;
  std::size_t stopped = 0;  ///< Ranks that have ended or frozen without an error.
  std::deque<Process> processes;

 private:
  void finishIfAll(const std::vector<std::pair<Rank, CallId>>& parties, std::size_t count) {
    const auto healthy = [&](const auto& party) {
      return at(party.first).awake() && linked(party.first, parties.front().first);
    };
    if (parties.size() == count && std::ranges::all_of(parties, healthy)) {
      for (const auto& [rank, callId] : parties) {
        post(rank, now + delay(), [done = callId](Process& process) { process.complete(done); });
      }
    }
  }

  std::multimap<Time, std::pair<Rank, std::function<void(Process&)>>> events_;
  std::map<std::pair<Rank, Rank>, Time> lastDelivery_;
  std::map<std::tuple<Id, Seq, Rank, Rank>, std::vector<std::pair<Rank, CallId>>> running_;
  std::map<int, TensorSpecs> sizes_;
};

void Process::start() {
  for (std::size_t rank = 0; rank < world_.processes.size(); ++rank) {
    node_.meet(static_cast<Rank>(rank));
  }
  for (Id id = 1; id <= world_.scenario.groups.size(); ++id) {
    if (const Ranks& members = world_.scenario.groups[id - 1]; contains(members, rank_)) {
      Lane& lane = node_.open({id, id, cat(id), members, world_.scenario.timeout}, world_.now);
      for (const Rank other : lane.watched()) {
        connect(other);
      }
      lanes_.push_back(id);
    }
  }
  if (contains(world_.scenario.connectors, rank_)) {
    node_.askToConnect(*node_.find(1));
  }
  tick();
}

void Process::connectBackend(Id /*lane*/) { world_.outcome.connected.push_back(rank_); }

/// Connecting to a rank that has ended is refused, which is the news of its end.
void Process::connect(Rank other) {
  Process& peer = world_.at(other);
  if (peer.connected_.insert(rank_).second && peer.life_ == Life::Gone &&
      world_.linked(rank_, other)) {
    world_.post(rank_, world_.now + world_.delay(), [&world = world_, other](Process& process) {
      process.node().peerGone(other, world.now);
    });
  }
  connected_.insert(other);
}

void Process::tick() {
  node_.tick(world_.now);
  world_.post(rank_, world_.now + Node::kTick, &Process::tick);
}

void Process::resume() {
  const std::vector<Step>& program = world_.scenario.programs[static_cast<std::size_t>(rank_)];
  while (life_ == Life::Running && !lanes_.empty()) {
    if (next_ == program.size()) {
      leave(std::nullopt);
    } else if (perform(program[next_])) {
      ++next_;
      posted_.reset();
      wakeAt_.reset();
    } else {
      break;
    }
  }
  abortIfAllowed();
  continueLeaving();
}

/// Returns whether the step is over.
bool Process::perform(const Step& step) {
  switch (step.type) {
    case Step::Type::Call:
      if (!posted_) {
        Lane& lane = *node_.find(step.group + 1);
        if (lane.failure()) {
          raise(lane.failure());
          return false;
        }
        posted_ = Node::nextCallId(lane, *step.call);
        calls_[*posted_] = world_.made[*posted_][rank_] = step.call;
        unwaited_.push_back(*posted_);
        if (step.touched) {
          touched_ = world_.spoilt = posted_;
        }
        node_.post(lane, step.call, world_.now);
        lane.poll(world_.now, true);
      }
      return !step.blocking || await(unwaited_.back());
    case Step::Type::WaitAll:
      while (!unwaited_.empty() && await(unwaited_.front())) {
        unwaited_.pop_front();
      }
      return unwaited_.empty();
    case Step::Type::Sleep:
      if (!wakeAt_) {
        wakeAt_ = world_.now + step.duration;
        world_.post(rank_, *wakeAt_, [](Process&) {});
      }
      return world_.now >= *wakeAt_;
    case Step::Type::Exit:
      ++world_.stopped;
      leave(std::nullopt);
      break;
    case Step::Type::Raise:
      leave(Raised{"ValueError: planted", {}});
      break;
    case Step::Type::Die:
      ++world_.stopped;
      vanish();
      break;
    case Step::Type::Freeze:
      life_ = Life::Frozen;
      break;
    case Step::Type::CutOffHost:
      world_.cutOff = hostOf(rank_);
      break;
  }
  return true;
}

bool Process::await(const CallId& callId) {
  const auto result = results_.find(callId);
  if (result == results_.end()) {
    wait_ = wait_ ? *wait_ : node_.beginWait(0, callId, false, world_.now);
    return false;
  }
  if (wait_) {
    node_.endWait(*wait_);
    wait_.reset();
  }
  if (result->second) {
    raise(result->second);
  }
  return !result->second;
}

void Process::raise(const ReportPtr& report) {
  world_.outcome.reports[report->id] = report;
  ++world_.outcome.raisers;
  world_.outcome.lastRaise = world_.now;
  node_.noteDelivered(report);
  if (world_.scenario.untilRaised) {
    life_ = Life::Stopped;
  } else if (world_.scenario.aborts) {
    markReadyToAbort();
  } else {
    leave(Raised{"CollectiveError", {}});
  }
}

void Process::markReadyToAbort() {
  life_ = Life::ReadyToAbort;
  for (const Id id : lanes_) {
    if (const Lane& lane = *node_.find(id); lane.failure()) {
      node_.markReadyToAbort(lane, kForever);
      braced_.insert(id);
    }
  }
}

void Process::abortIfAllowed() {
  if (life_ != Life::ReadyToAbort || world_.now < node_.abortsHeldUntil()) {
    return;
  }
  for (const Id id : braced_) {
    for (const Rank member : world_.scenario.groups[id - 1]) {
      if (world_.at(member).life_ == Life::Running) {
        world_.outcome.violations.push_back(cat("rank ", rank_, " aborted under rank ", member));
      }
    }
  }
  leave(Raised{"CollectiveError", {}});
}

void Process::leave(std::optional<Raised> raised) {
  life_ = Life::Draining;
  inError_ = raised.has_value();
  deadline_ = inError_ ? world_.now + 700ms : kForever;
  node_.noteExiting();
  node_.noteRaised(std::move(raised));
  for (const Id id : lanes_) {
    node_.find(id)->beginClose({}, world_.now);
  }
}

void Process::continueLeaving() {
  const auto drained = [&](Id id) {
    const Lane& lane = *node_.find(id);
    return !lane.firstUnfinished(inError_) && !lane.owesWarnings();
  };
  if (life_ == Life::Draining &&
      (world_.now >= deadline_ || std::ranges::all_of(lanes_, drained))) {
    for (const Id id : lanes_) {
      if (const ReportPtr& failure = node_.find(id)->failure(); failure && !inError_) {
        world_.outcome.reports[failure->id] = failure;
        node_.noteDelivered(failure);
      }
      node_.close(id);
    }
    node_.sayFarewell();
    life_ = Life::SayingFarewell;
    deadline_ = world_.now + 500ms;
  }
  if (life_ == Life::SayingFarewell && (node_.farewellHeard() || world_.now >= deadline_)) {
    vanish();
  }
}

void Process::vanish() {
  life_ = Life::Gone;
  // The news comes by another connection than the rank's messages, and can overtake them.
  for (const Rank other : connected_) {
    if (world_.linked(rank_, other)) {
      world_.post(other, world_.now + world_.delay(), [&world = world_, gone = rank_](Process& p) {
        p.node().peerGone(gone, world.now);
      });
    }
  }
}

void Process::send(Rank to, const Message& message) {
  connect(to);
  addressed_.insert(to);
  voteMessages_ += std::holds_alternative<MergedVotes>(message) ? 1 : 0;
  world_.outcome.mostVoteMessages = std::max(world_.outcome.mostVoteMessages, voteMessages_);
  world_.outcome.mostPeers = std::max(world_.outcome.mostPeers, addressed_.size());
  if (world_.tap) {
    world_.tap(message);
  }
  const std::optional<Message> sent =
      world_.scenario.throughWire ? decode(encode(message)) : message;
  if (!sent) {
    world_.outcome.violations.emplace_back("a message did not survive the wire");
    return;
  }
  world_.deliver(rank_, to, [&world = world_, from = rank_, copy = *sent](Process& process) {
    process.node().receive(from, copy, world.now);
  });
}

void Process::wake(Rank rank) {
  world_.post(rank, world_.now + world_.delay(),
              [&world = world_](Process& process) { process.node().poll(world.now); });
}

std::shared_ptr<void> Process::shareBoard(Id lane, std::size_t bytes, const Ranks& others) {
  const auto rows = std::make_shared<std::vector<Board::Row>>(bytes / sizeof(Board::Row));
  const std::shared_ptr<void> memory(rows, rows->data());
  for (const Rank other : others) {
    world_.post(other, world_.now + world_.delay(), [=, &world = world_](Process& process) {
      process.node().attachBoard(lane, memory, bytes, world.now);
    });
  }
  return memory;
}

std::uint64_t Process::hostOf(Rank rank) { return world_.hostOf(rank); }
bool Process::reachable(Rank rank) { return world_.linked(rank_, rank); }
std::uint64_t Process::random() { return world_.generator(); }

void Process::matched(const CallId& callId, Rank sender) {
  if (results_.contains(callId)) {
    return;
  }
  if (callId.transfer) {
    world_.launchTransfer(rank_, callId, calls_.at(callId), sender);
  } else {
    world_.launchCollective(rank_, callId);
  }
}

void Process::complete(const CallId& callId) {
  if (const CallPtr& call = calls_.at(callId); call->valueCheck) {
    const ValueSummary summary{.call = call, .touched = callId == touched_ ? "tensor" : ""};
    node_.audit(callId, std::make_shared<const ValueSummary>(summary), world_.now);
  } else {
    succeed(callId);
  }
}

void Process::cleared(const CallId& callId) {
  world_.post(rank_, world_.now, [callId](Process& process) { process.succeed(callId); });
}

void Process::succeed(const CallId& callId) {
  if (callId == world_.spoilt && !results_.contains(callId)) {
    world_.outcome.violations.push_back(cat("rank ", rank_, " was given a bad value"));
  }
  if (results_.emplace(callId, nullptr).second) {
    node_.finish(callId, world_.now);
  }
}

void Process::ended(const CallId& callId, const ReportPtr& report) {
  results_.emplace(callId, report);
}

}  // namespace

Outcome simulate(const Scenario& scenario, std::uint64_t seed, const Tap& tap) {
  return World(scenario, seed, tap).run();
}

}  // namespace checked_nccl::test
