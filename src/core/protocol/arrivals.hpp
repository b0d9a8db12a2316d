#pragma once

// What processes that wait for their job to form leave in the store.

#include "core/report/report.hpp"

namespace checked_nccl {

/// One process's claim to a place in the job.
struct Arrival {
  std::uint64_t nonce = 0;
  Process process;
  Rank worldSize = 0;
  SitePtr site = unknownSite();
};

/// The processes that have come, as one of them has counted.
struct Arrivals {
  /// Ranks that were given one world size.
  struct Party {
    Rank worldSize = 0;
    Ranks ranks;
    SitePtr site = unknownSite();  ///< Of the first.
  };

  std::vector<Party> parties;      ///< The largest first.
  Ranks twice;                     ///< Ranks that several processes claim.
  std::vector<Process> processes;  ///< Those of `twice`, and a few of each party.
  Rank formed = 0;                 ///< The size of a job that has formed at this store, if any has.
  std::int64_t nanosecondsSinceEpoch = 0;

  bool conflicts() const { return parties.size() > 1 || !twice.empty(); }
};

/// The sign of life of the process that counts.
struct Heartbeat {
  enum class Stage : std::uint8_t { Counting, Refusing, Over };

  std::uint64_t counter = 0;  ///< Its `Arrival::nonce`.
  std::uint64_t round = 0;    ///< Names the keys under which the others are to sign.
  Rank worldSize = 0;
  std::uint64_t beats = 0;
  std::uint64_t version = 0;  ///< Changes with the round's `Arrivals`; 0 while there is none.
  Stage stage = Stage::Counting;
};

}  // namespace checked_nccl
