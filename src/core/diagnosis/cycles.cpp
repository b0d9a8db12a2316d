// Deadlocks, among threads that wait in calls or for their GPUs, and calls that wait on GPUs.

#include <algorithm>
#include <set>
#include <utility>

#include "core/base/timing.hpp"
#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/wait_graph.hpp"

namespace checked_nccl {
namespace {

/// Whether no member can finish the call before all have started it.
bool needsEveryone(const Call& call) {
  return info(call.op).waitsForAll &&
         std::ranges::all_of(call.tensors, [](auto& t) { return t.numel() != 0; });
}

/// A rank's program, or a launch on its GPU that has no other ahead of it.
struct Waiter {
  Rank rank = 0;
  std::uint64_t launch = 0;  ///< 0 for the program.

  auto operator<=>(const Waiter&) const = default;
};

/// Why a waiter cannot go on.
struct Holder {
  Waiter next;
  const Wait* wait = nullptr;           ///< Null for a program that is behind its own GPU.
  const ThreadState* thread = nullptr;  ///< Which is then seen to be, if this is not null.
};

/// The largest set of waiters of which each needs another in the set. Each program has been seen
/// twice with no activity between, so there was one moment at which all were in these waits.
class StuckWaiters {
 public:
  StuckWaiters(const Snapshot& snapshot, WaitGraph& graph, Proof proof)
      : snapshot_(snapshot), graph_(graph), proof_(proof) {
    for (const auto& [rank, entry] : snapshot.ranks) {
      if (entry.presence != Presence::Answered || (!entry.steady && proof == Proof::Gpu)) {
        continue;
      }
      if (entry.steady) {
        stuck_.insert({rank});
      }
      for (const Wait& call : entry.status->queue) {
        stuck_.insert(headOf(rank, call));
      }
    }
    for (std::size_t before = 0; before != stuck_.size();) {
      before = stuck_.size();
      parties_.clear();
      for (auto waiter = stuck_.begin(); waiter != stuck_.end();) {
        waiter = holderOf(*waiter) ? std::next(waiter) : stuck_.erase(waiter);
      }
    }
  }

  /// What keeps the asker's own call from ending.
  std::optional<Waiter> holderOf(const Wait& own) {
    const Rank self = snapshot_.self;
    const Wait* launched = sideOf(*snapshot_.status(self), self, own);
    return launched != nullptr && stuck_.contains(headOf(self, *launched))
               ? headOf(self, *launched)
               : partiesOf(self, own, false).holder();
  }

  /// Follows the holders until they close, and returns the loop.
  std::vector<std::pair<Waiter, Holder>> cycleFrom(Waiter waiter) {
    std::vector<std::pair<Waiter, Holder>> path;
    for (std::set<Waiter> seen; seen.insert(waiter).second; waiter = path.back().second.next) {
      path.emplace_back(waiter, holderOf(waiter).value_or(Holder{waiter}));
    }
    path.erase(path.begin(), std::ranges::find(path, waiter, &std::pair<Waiter, Holder>::first));
    return path;
  }

 private:
  /// Those that have yet to start their sides of a call.
  struct Parties {
    std::optional<Waiter> stuck;  ///< The first that never will.
    bool anyFree = false;
    bool allNeeded = false;

    std::optional<Waiter> holder() const { return allNeeded || !anyFree ? stuck : std::nullopt; }
  };

  Waiter headOf(Rank rank, const Wait& call) const {
    return {rank, snapshot_.status(rank)->headOf(call, proof_ != Proof::Gpu).launch};
  }

  const Parties& partiesOf(Rank rank, const Wait& wait, bool onGpu) {
    const CallId& id = wait.callId;
    const auto [known, fresh] =
        parties_.try_emplace({id, id.p2p ? rank : kAnyRank, onGpu, wait.matched});
    Parties& parties = known->second;
    if (!fresh) {
      return parties;
    }
    const auto add = [&](const Waiter& party) {
      if (stuck_.contains(party)) {
        parties.stuck = parties.stuck.value_or(party);
      } else if (!snapshot_.departed(party.rank, id.lane)) {
        parties.anyFree = true;
      }
    };
    const Blockers& blockers = graph_.blockers(rank, wait);
    std::ranges::for_each(blockers.ranks, [&](Rank absent) { add({absent}); });
    parties.allNeeded = !onGpu ? !blockers.anyOne
                               : proof_ == Proof::Gpu || needsEveryone(*wait.call) ||
                                     (wait.call->op == Op::Recv && !wait.matched);
    if (onGpu && (wait.matched || !id.p2p)) {
      for (const Rank party : checked_nccl::partiesOf(snapshot_, rank, wait)) {
        const Status* status = snapshot_.status(party);
        const Wait* side = status != nullptr ? sideOf(*status, rank, wait) : nullptr;
        if (side != nullptr && headOf(party, *side).launch != side->launch) {
          add(headOf(party, *side));
        } else if (status == nullptr || (side != nullptr && side->reach < Reach::Reached)) {
          parties.anyFree = true;
        }
      }
    }
    return parties;
  }

  /// A send, or a call with a root, may end without some of its parties. So it is stuck only if it
  /// has not ended in all this time, and none of them can come.
  std::optional<Holder> holderOfLaunch(Rank rank, std::span<const Wait> calls) {
    std::optional<Holder> holder;
    bool mayEnd = false;
    for (const Wait& call : calls) {
      const Parties& parties = partiesOf(rank, call, true);
      if (parties.stuck && !call.bounded) {
        holder = {*parties.stuck, &call};
        if (parties.allNeeded) {
          return holder;
        }
      }
      mayEnd = mayEnd || parties.anyFree || call.reach != Reach::Inside;
    }
    return mayEnd ? std::nullopt : holder;
  }

  /// The launch that keeps a thread in CUDA. Until the GPU has reached that, the thread may only be
  /// waiting for room in its queue.
  std::optional<Holder> holderOfThread(const Status& status, const ThreadState& thread) const {
    for (const Wait& call : status.queue) {
      if (thread.blockedFor >= kLingering && thread.stream != 0 &&
          (thread.stream == kAllStreams || thread.stream == call.heldStream.stream) &&
          status.headOf(call, true).reach >= Reach::Reached &&
          stuck_.contains(headOf(status.rank, call))) {
        return Holder{.next = headOf(status.rank, call), .thread = &thread};
      }
    }
    return std::nullopt;
  }

  std::optional<Holder> holderOfProgram(const Status& status) {
    const auto holderOfWait = [&](const Wait& wait) {
      return wait.bounded ? std::nullopt : partiesOf(status.rank, wait, false).holder();
    };
    const auto isStuck = [&](const Wait& wait) { return holderOfWait(wait).has_value(); };
    const bool polls = std::ranges::count(status.waits, Wait::Manner::Polled, &Wait::manner) != 0;
    const bool known = status.sample && !status.sample->holdsGil;
    Proof proof = polls                                                   ? Proof::Polling
                  : known && std::ranges::all_of(status.futures, isStuck) ? Proof::Certain
                                                                          : Proof::OtherThreads;
    std::optional<Holder> holder;
    for (const ThreadState& thread :
         known ? std::span(status.sample->threads) : std::span<const ThreadState>()) {
      if (const std::optional<Holder> gpu = holderOfThread(status, thread)) {
        holder = holder ? holder : gpu;
      } else if (std::ranges::count(status.waits, thread.id, &Wait::thread) == 0) {
        const bool idle = thread.daemon && !thread.madeCalls;
        proof = std::max(proof, idle ? Proof::IdleThreads : Proof::OtherThreads);
      }
    }
    if (proof > proof_ || status.busy || !std::ranges::all_of(status.waits, isStuck)) {
      holder.reset();
    } else if (const auto next =
                   status.waits.empty() ? std::nullopt : holderOfWait(status.waits.front())) {
      holder = {*next, status.waits.data()};
    }
    if (!holder && proof_ == Proof::Gpu && !status.queue.empty() &&
        stuck_.contains(headOf(status.rank, status.queue.front()))) {
      holder = {headOf(status.rank, status.queue.front())};
    }
    return holder;
  }

  std::optional<Holder> holderOf(const Waiter& waiter) {
    const Status& status = *snapshot_.status(waiter.rank);
    return waiter.launch != 0
               ? holderOfLaunch(waiter.rank, status.launchOf({.launch = waiter.launch}))
               : holderOfProgram(status);
  }

  const Snapshot& snapshot_;
  WaitGraph& graph_;
  const Proof proof_;
  std::set<Waiter> stuck_;
  std::map<std::tuple<CallId, Rank, bool, bool>, Parties> parties_;
};

Cycle describe(const StuckCall& stuck, const std::vector<std::pair<Waiter, Holder>>& path,
               Proof proof) {
  constexpr std::size_t kMostPlaces = 3;
  std::vector<Edge> edges;
  std::vector<Row> threads;
  bool onGpu = false;
  bool crossed = false;
  for (const auto& [waiter, holder] : path) {
    onGpu = onGpu || waiter.launch != 0;
    crossed = crossed || (waiter.launch != 0 && holder.next.launch != 0);
    if (holder.wait != nullptr) {
      edges.push_back({waiter.rank, holder.wait});
    } else if (holder.thread != nullptr) {
      addRow(threads, {.ranks = {waiter.rank}, .stack = holder.thread->stack});
    }
  }
  Cycle cycle{describeCycle(stuck, std::move(edges)), proof, onGpu};
  Finding& finding = cycle.diagnosis.finding;
  if (proof == Proof::Gpu) {
    finding.note("blocked_behind_gpu"_code,
                 "a thread that waits for the GPU, as in .item(), is blocked behind such a call");
  } else if (crossed) {
    finding.note("crossed_on_stream"_code,
                 "a rank has launched the call that another needs, but behind one that cannot end");
  }
  for (const Row& row : std::span(threads).first(std::min(threads.size(), kMostPlaces))) {
    finding.note("thread_behind_gpu"_code, rankList(sorted(row.ranks)),
                 agree(row.ranks, " waits for its GPU", " wait for their GPUs"),
                 row.stack.empty() ? "" : " at " + fullPlace(row.stack),
                 ", and so can make no further call");
  }
  return cycle;
}

}  // namespace

std::optional<Cycle> diagnoseCycle(const StuckCall& stuck) {
  WaitGraph graph(stuck.snapshot);
  for (const Proof proof :
       {Proof::Certain, Proof::IdleThreads, Proof::OtherThreads, Proof::Polling, Proof::Gpu}) {
    StuckWaiters waiters(stuck.snapshot, graph, proof);
    if (const std::optional<Waiter> start = waiters.holderOf(ownWait(stuck))) {
      return describe(stuck, waiters.cycleFrom(*start), proof);
    }
  }
  return std::nullopt;
}

void noteDoubt(Cycle& cycle, Time waited) {
  if (cycle.proof != Proof::Certain) {
    cycle.diagnosis.finding.note(
        "cycle_unbroken"_code,
        cycle.proof < Proof::Polling
            ? "other threads or callbacks might have broken the cycle, but none did"
            : "nothing broke the cycle",
        " in ", seconds(waited));
  }
}

}  // namespace checked_nccl
