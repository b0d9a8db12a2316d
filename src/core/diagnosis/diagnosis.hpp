#pragma once

// Each function is pure, and looks for one family of faults in the evidence.

#include <optional>
#include <stdexcept>
#include <utility>

#include "core/diagnosis/snapshot.hpp"
#include "core/protocol/messages.hpp"

namespace checked_nccl {

/// The other end of a send or recv where that end is known, and else all members of the lane.
Ranks neededRanks(const LaneSpec& lane, const PendingCall& pending);

/// A fault that no waiting can mend, or the report that a member already has for the lane.
std::optional<Diagnosis> diagnoseFault(const StuckCall& stuck);

/// The members' calls differ, or one is wrong by itself.
std::optional<Diagnosis> diagnoseMismatch(const StuckCall& stuck);

/// The call was made from different lines.
std::optional<Diagnosis> diagnoseSites(const StuckCall& stuck, bool warning);

/// Some members' outputs share memory.
std::optional<Diagnosis> diagnoseSharedSlots(const StuckCall& stuck);

/// The members list different ranks for a group that they are making.
std::optional<Diagnosis> diagnoseCreation(const StuckCall& stuck);

/// The inner backend refused on some ranks a call that it is running on the others.
std::optional<Diagnosis> diagnoseRefusal(const StuckCall& stuck);

/// A rank that the call needs has left or died.
std::optional<Diagnosis> diagnoseDeparture(const StuckCall& stuck);

/// The GPU of a rank that the call needs has failed.
std::optional<Diagnosis> diagnoseDevice(const StuckCall& stuck);

/// NCCL has lost a connection, whatever has become of the members.
std::optional<Diagnosis> diagnoseLink(const StuckCall& stuck);

/// How sure it is that a cycle of waits will never be broken.
enum class Proof : std::uint8_t {
  Certain,       ///< The ranks in the cycle have no other threads.
  IdleThreads,   ///< The ranks have only daemon threads that never made a call.
  OtherThreads,  ///< The ranks have threads that may yet make the missing calls.
  Polling,       ///< A rank only polls its call, and so may go on without it.
  Gpu,           ///< It is not seen that a thread, or a later call, waits for a call on its GPU.
};

struct Cycle {
  Diagnosis diagnosis;
  Proof proof;
  bool onGpu = false;  ///< A call on a GPU is part of it.
};

/// The pending call is held up by ranks that wait for each other.
std::optional<Cycle> diagnoseCycle(const StuckCall& stuck);

/// For a cycle that is reported after `waited`, and may not have been proven.
void noteDoubt(Cycle& cycle, Time waited);

/// Whether the pending call is a recv in a daemon thread, which the program may end without.
bool isBackgroundRecv(const StuckCall& stuck);

/// Whether `rank` is blocked until the asker does something, directly or through other ranks.
bool waitsForAsker(const Snapshot& snapshot, Rank rank);

/// Says who is late and where they are. This always has an answer.
Diagnosis diagnoseLateness(const StuckCall& stuck, Time waited);

/// A send or recv is wrong by itself.
std::optional<Finding> describeInvalidP2p(Rank rank, const CallPtr& call);

Finding describeP2pMismatch(const LaneSpec& lane, Rank receiver, const P2pMismatch& mismatch);

/// The program has dropped the Work of a send that is under way.
Finding describeDroppedSend(Rank sender, const CallPtr& call);

/// The checker itself has failed. `rank` noticed that, and `what` is a clause that gives the cause.
Finding describeInternalError(Rank rank, const std::string& what);

/// Adds the calls before this one, and where the ranks parted.
void addHistory(const StuckCall& stuck, Finding& finding);

/// Says who is in the group, if that is not all of the job's ranks.
void addMembers(const StuckCall& stuck, std::size_t jobSize, Finding& finding);

/// Adds the cause, where the evidence shows one.
void addCause(const StuckCall& stuck, Finding& finding);

/// Rewrites what a finding says of its effect, for a job that is not enforced.
void describeAsUnenforced(Finding& finding);

/// The ranks that wait for NCCL to connect, in a call that their peers have made too.
Ranks connectingRanks(const Snapshot& snapshot);

/// This rank is leaving in error, and the call is still on its GPU.
Finding describeAbandonment(const StuckCall& stuck);

/// The outcome of a call that may have run in part. Kernels behind one run on what it has left.
std::string mayHaveStarted(bool onGpu);

/// A report's last sentence, which says what has become of the call and its tensors.
std::string outcomeOf(const StuckCall& stuck, const Finding& finding);

// What a report says of calls that have been found to differ.

/// Ranks whose calls agree with each other.
struct Classes {
  std::vector<Ranks> ranks;
  std::vector<CallPtr> calls;  ///< The first of each class.
};

/// A headline for classes that came through different lines, or are for different values.
std::string apartSummary(const Classes& classes, const Ranks& suspects);

/// Adds the notes and the general advice for the finding's marked field.
void explainDifference(const StuckCall& stuck, const Classes& classes, Finding& finding);

// A job that cannot form.

/// What a process knows of how its job is being formed.
struct Startup {
  std::string call;              ///< "init_process_group"
  bool firstHostsStore = false;  ///< So rank 0 is running if the store answers.
  SitePtr site = unknownSite();
};

/// `arrived` must not be empty.
Arrivals countArrivals(const std::vector<Arrival>& arrived);

/// Nothing if all have come, and agree.
std::optional<Finding> diagnoseStartup(const Arrivals& arrivals, const Startup& startup);

/// This rank cannot connect to the store at `address`.
Finding describeUnreachableStore(const Process& self, const SitePtr& site,
                                 const std::string& address, const std::string& why);

/// Thrown for a finding of kind `Startup`. Ranks that have the same finding have the same id.
struct StartupFailure : std::runtime_error {
  StartupFailure(Finding found, std::uint64_t reportId)
      : std::runtime_error(found.summary), finding(std::move(found)), id(reportId) {}

  Finding finding;
  std::uint64_t id;
};

}  // namespace checked_nccl
