#pragma once

// What the program's loops and branches say of two ranks that are at different lines.

#include "core/call/site.hpp"

namespace checked_nccl {

/// A clause, and the frame that it governs.
struct ActiveClause {
  const Frame* frame = nullptr;
  const Clause* clause = nullptr;

  explicit operator bool() const { return clause != nullptr; }

  /// Whether its condition names the rank, as `if rank == 0` or `if is_main_process()` do.
  bool asksForRank() const;

  /// "`if rank == 0` at train.py:23"
  std::string spelt() const;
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
