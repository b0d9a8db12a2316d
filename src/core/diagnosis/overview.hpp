#pragma once

// What a whole job is doing, for `checked-nccl status`.

#include "core/diagnosis/snapshot.hpp"

namespace checked_nccl {

/// All that a job status gather has found.
struct JobStatus {
  Snapshot snapshot;            ///< Without its `lanes`.
  std::map<Id, Ranks> members;  ///< Of the asker's lanes.
  // The process adds the rest.
  std::uint64_t job = 0;  ///< 0 until it has formed.
  std::vector<Process> processes;
  std::size_t hosts = 0;
  Time sinceEpoch{};
  bool enforced = true;
};

/// Of the lane with the rank's latest call. Null if it has made none.
const Pace* latestPace(const Status& status);

/// Ranks that are doing the same, if perhaps in different groups or for different lengths of time.
struct Activity {
  Row row;                                     ///< Its call is that of the first rank.
  bool sameCall = true;                        ///< The others' arguments are the same too.
  std::map<Id, std::string> groups;            ///< The names of the lanes that the calls are in.
  std::optional<std::pair<Seq, Seq>> seqs;     ///< The least and the greatest.
  std::optional<std::pair<Time, Time>> times;  ///< Since that call; with none, since the last.
  Ranks awaited;
  std::string gpuWork;  ///< What the first rank's GPU is stuck in, if that is no call.
};

struct Overview {
  std::string summary;
  std::vector<Activity> activities;  ///< Those that explain most come first.
  std::map<Ranks, Ranks> waiters;    ///< By the ranks that they wait for.
  Ranks heldUpBy;                    ///< Others wait for these, which wait for nobody.
  Ranks silent;
  std::vector<std::string> errors;  ///< The headlines of the reports that have failed a group.
};

Overview overviewOf(const JobStatus& jobStatus);

/// As JSON with the text in it, which docs/tools.md describes.
std::string renderOverview(const JobStatus& jobStatus);

}  // namespace checked_nccl
