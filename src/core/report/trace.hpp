#pragma once

// A rank's recent calls and running totals, for people and tools to read afterwards.

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/call/call.hpp"
#include "core/report/coverage.hpp"
#include "core/report/suppressions.hpp"

namespace checked_nccl {

/// How long a rank was in a lane's calls until the others had made them too. The member that
/// has waited least is the one that was waited for.
struct Waiting {
  struct AtSite {
    std::string place;
    Op op = Op::Barrier;
    Time time{};
    std::uint64_t calls = 0;
  };

  Time span{};  ///< The time in which that was.
  Time total{};
  std::vector<AtSite> sites;  ///< The few with the most, longest first.
};

/// What it takes to tell a straggler.
struct Waits {
  Waiting onHost;
  Waiting onGpu;  ///< By the GPU's own clock, from when it reached a call until that had ended.
  Ranks peers;    ///< See `P2pMatcher::regularPeers`.
};

/// How many collectives, and how many messages, of each lane a trace has.
inline constexpr std::size_t kTraceLength = 64;

struct TracedCall {
  enum class Outcome : std::uint8_t { Open, Agreed, Apart, Refused };

  CallPtr call;
  std::optional<Seq> seq;  ///< Absent for a send or recv.
  Rank peer = kAnyRank;
  Outcome outcome = Outcome::Open;
  Time made{};
  std::optional<Time> agreed;
  std::optional<Time> ended;
  bool predicted = false;
};

struct Traffic {
  struct Count {
    std::uint64_t calls = 0;
    std::uint64_t bytes = 0;
  };

  std::array<Count, kOpCount> ops{};
  std::map<Rank, Time> waitedFor;  ///< From a call until that rank, the last, had made its own.
  std::uint64_t arrivedLast = 0;
  std::uint64_t predicted = 0;

  void count(const Call& call) {
    Count& total = ops[static_cast<std::size_t>(call.op)];
    ++total.calls;
    total.bytes += call.bytes;
  }
};

struct LaneTrace {
  Id id = 0;
  std::string name;
  std::string device;
  Ranks members;
  bool failed = false;
  std::vector<TracedCall> calls;  ///< In the order that they were made.
  Traffic traffic;
  Seq next = 0;  ///< The collectives below this have been made.
  Waits waits;
  std::vector<CoverageRow> coverage;
};

/// How often a report has been found again, by its id.
using Repeats = std::map<std::uint64_t, std::uint64_t>;

/// A call in which a thread or a GPU is blocked.
struct TracedWait {
  CallId id;
  CallPtr call;
  Time waited{};
  bool onGpu = false;
  bool matched = false;
};

struct TraceHeader {
  std::uint64_t job = 0;
  Rank rank = 0;
  std::size_t worldSize = 0;
  std::string host;
  std::int64_t pid = 0;
  std::string reason;
  std::string signal;  ///< Its name, where that is the reason.
  std::vector<std::uint64_t> reports;
  Repeats repeats;
  Time now{};
  Time sinceEpoch{};  ///< The same moment as `now`, on the wall clock.
  Time began{};       ///< When the job formed.
  bool enforced = true;
  std::vector<Suppressed> suppressed;
  std::vector<TracedWait> waits;
  Stack at;  ///< Where the program was, if that was looked at.
};

/// As JSON, which docs/tools.md describes.
std::string renderTrace(const TraceHeader& header, const std::vector<LaneTrace>& lanes);

/// As JSON, which docs/reference.md describes.
std::string renderStats(Rank rank, const std::vector<LaneTrace>& lanes,
                        const std::vector<Suppressed>& suppressed, const Repeats& repeats);

}  // namespace checked_nccl
