#pragma once

// Runs whole jobs on one thread, in simulated time. All of src/core and src/runtime is the real
// code. Only src/os and src/transport are replaced, by os.cpp and network.cpp here, and the inner
// backends by backends.cpp.

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/protocol/messages.hpp"
#include "runtime/process/settings.hpp"

namespace checked_nccl::test {

struct Step {
  enum class Type : std::uint8_t {
    Call,
    Batched,  ///< A GPU call that is launched at the next EndBatch.
    EndBatch,
    Recorded,  ///< A GPU call that is made at the next Replay.
    Replay,
    WaitAll,  ///< For the CPU calls, and then for the GPU, as .item() does.
    NewGroup,
    Connect,
    Sample,   ///< As before an optimizer's step.
    Request,  ///< check_replicas.
    Drop,     ///< Drops the Work of the latest CPU call.
    Count,    ///< Adds what `stats` says to the outcome.
    Sleep,
    Exit,
    Raise,
    Abandon,    ///< Destroys one group while an exception is being handled.
    Abort,      ///< Aborts one group.
    BreakNccl,  ///< The group's kernels never end, and its backend says so.
    DropAll,    ///< The same, and it says nothing.
    Compute,    ///< Queues a kernel of this `duration`.
    FailGpu,    ///< The same, and at its end the GPU fails.
    Die,
    DieLater,  ///< After `duration`, wherever the program is then.
    Freeze,
    Pause,  ///< For `duration` nothing of the process runs, as on a busy host.
    CutOffHost,
    BreakLinks,  ///< For `duration`, no connection to or from this rank's host can be made.
  };
  enum class Trouble : std::uint8_t {
    None,
    Differs,       ///< Some rank's call does not fit, so no rank may be given a result.
    Touched,       ///< This rank spoils its buffer.
    Refused,       ///< The inner backend throws at the launch.
    RefusedByAll,  ///< So it does on every rank, and the program goes on.
  };

  Type type = Type::Call;
  std::size_t group = 0;
  CallPtr call;
  bool blocking = true;
  Time duration{};
  Trouble trouble = Trouble::None;
  Ranks members;  ///< For NewGroup, in place of the group's.
  checked_nccl::Sample sample;
};

struct Group {
  Ranks members;
  bool onGpu = false;
  bool madeByProgram = false;  ///< By a NewGroup step, and not before the first step.
};

struct Scenario {
  std::vector<std::uint64_t> hosts;  ///< By rank.
  std::vector<Group> groups;
  std::vector<std::vector<Step>> programs;  ///< By rank.
  Time timeout{};
  Time longestDelay{};
  Time hop{};  ///< Where set, every delay is exactly this.
  std::optional<LaunchPolicy> policy;
  ReplicaPolicy replicas = ReplicaPolicy::Warn;
  bool throughWire = false;     ///< Encode and decode every message, which is slower.
  bool resets = false;          ///< Connections between hosts break now and then.
  bool refusesThreads = false;  ///< No rank can start more than those that it has reserved.
  bool echoes = false;          ///< The inner backends fail their calls when a peer's process ends.
  bool eagerSends = false;      ///< A GPU send ends without its recv.
  bool lingers = false;         ///< After an error, a program waits for its GPU before it leaves.
  bool destroys = false;        ///< After an error, a program first destroys its groups.
  bool meetsByGroup = false;    ///< A rank knows only the members of its own groups.
  bool checksMessages = false;  ///< GPU messages whose ends differ must not both be launched.
  Ranks armable;                ///< Their programs are in Python, and the others' in C++.
  std::function<void(Message&)> tamper;  ///< Changes messages on their way.
  bool untilRaised =
      false;  ///< Stop once every living rank has raised, without the final statuses.
  std::vector<std::pair<Rank, Time>> questions;  ///< Whom `checked-nccl status` asks, and when.
};

struct Outcome {
  std::map<std::uint64_t, ReportPtr> reports;  ///< Those that have failed a group, by id.
  std::size_t raisers = 0;
  std::vector<std::string> violations;
  std::vector<std::string> notices;  ///< Their first lines, from all ranks.
  std::vector<std::string> warnings;
  std::vector<ReportPtr> errors;  ///< Under `observe`: those that have reached any rank, in order.
  std::vector<std::pair<Time, std::string>> answers;  ///< To the questions, with the time taken.
  Ranks connected;         ///< A rank for each time that one connected its backend late.
  std::size_t resent = 0;  ///< Connections that broke with messages unacknowledged.
  std::size_t gpuLaunches = 0;
  std::size_t calls = 0;      ///< Summed over the ranks, at their Count steps.
  std::size_t predicted = 0;  ///< Among those.
  Time lastCount{};
  Time lastRaise{};  ///< Times are from the start.
  Time firstFailure = kForever;
  Time lastLaunch{};                 ///< Of a collective.
  std::size_t mostVoteMessages = 0;  ///< The most that any one rank sent.
  std::size_t mostMessages = 0;      ///< The same for all kinds, wake-ups included.
  std::size_t mostPeers = 0;         ///< The most ranks that any one rank sent messages to.
};

using Tap = std::function<void(const Message&)>;

/// With SIMULATION_LOG set, the ranks' debug logs and all else that they print go to stderr.
Outcome simulate(const Scenario& scenario, std::uint64_t seed, const Tap& tap = {});

}  // namespace checked_nccl::test
