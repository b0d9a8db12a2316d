#pragma once

// Each function looks for one cause of a fault that has been found. It may add notes; if it gives a
// help, it returns true. docs/evidence.md has the evidence that each sentence needs.

#include "core/base/types.hpp"
#include "core/call/site.hpp"
#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// A split needs all of its parent, and batched messages miss single ones.
bool blameNcclRules(const StuckCall& stuck, Finding& finding);

/// Two threads use one group.
bool blameThreads(const StuckCall& stuck, Finding& finding);

/// DDP's state shows what a rank's training loop has done.
bool blameTraining(const StuckCall& stuck, Finding& finding);

/// A rank has left its routine just where it used to make the call that the others wait in.
bool blameRoutine(const StuckCall& stuck, Finding& finding);

/// Look-alike calls are on different groups, or a rank has not made a group.
bool blameGroups(const StuckCall& stuck, Finding& finding);

/// The two ends of a stream of messages disagree on how many there are.
bool blameMessageCounts(const StuckCall& stuck, Finding& finding);

/// Only some ranks have entered a feature of torch that needs them all.
bool blameFeature(const StuckCall& stuck, Finding& finding);

/// The ranks' calls line up again if one that only some of them made is left out.
bool blameOddCall(const StuckCall& stuck, Finding& finding);

/// A rank has made fewer passes through a DDP model, for a reason that is not known.
bool blameFewerPasses(const StuckCall& stuck, Finding& finding);

/// A call is in a branch that the other ranks are not in.
bool blameBranch(const StuckCall& stuck, Finding& finding);

/// A call waits where the plain backend might have let it finish.
bool blameOwnRules(const StuckCall& stuck, Finding& finding);

/// Names the branches that the ranks were in where they parted.
void noteBranches(const StuckCall& stuck, Finding& finding);

/// What to do about the `late` ranks of a timeout.
void adviseOnLateness(const StuckCall& stuck, const Ranks& late, Finding& finding);
void adviseOnHosts(const Ranks& ranks, Finding& finding);

inline bool anyCall(const Finding& finding, FunctionRef<bool(const Call&)> test) {
  return std::ranges::any_of(finding.rows,
                             [&](const Row& row) { return row.call && test(*row.call); });
}

// What the program's loops and branches say of two ranks that are at different lines.

/// A clause, and the frame that it governs.
struct ActiveClause {
  const Frame* frame = nullptr;
  const Clause* clause = nullptr;

  explicit operator bool() const { return clause != nullptr; }

  /// Whether its condition names the rank, as `if rank == 0` or `if is_main_process()` do.
  bool asksForRank() const;

  /// " is under `if rank == 0` at train.py:23"
  std::string relation() const;
};

struct PathDifference {
  ActiveClause branch;       ///< One that this rank is in, and the other is not.
  ActiveClause leftLoop;     ///< The innermost that the other rank is in, and this one is not.
  bool past = false;         ///< This rank is at a later line of a function that both are in.
  bool inUsersCode = false;  ///< They parted in the user's code, and its control flow is known.
  bool hidden =
      false;  ///< A library or a loop, such as one over hooks, decided that its line runs.
};

/// The result points into the sites. Against an unknown site, all of the other's frames count.
PathDifference comparePaths(const Site& own, const Site& other);

}  // namespace checked_nccl
