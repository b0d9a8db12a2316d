#include "core/diagnosis/snapshot.hpp"

#include <algorithm>
#include <utility>

#include "core/base/text.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

Sentence threadState(const ThreadState& thread, bool holdsGil) {
  switch (thread.blockedOn) {
    case BlockedOn::Input:
      return {"waits_for_input"_code, "waits for standard input at"};
    case BlockedOn::FileLock:
      return {"waits_for_lock"_code, "waits for a file lock at"};
    case BlockedOn::Store:
      return {"waits_for_store"_code, "waits for a key in the store at"};
    case BlockedOn::Gpu:
      return {"waits_for_gpu"_code, "waits for its GPU at"};
    case BlockedOn::None:
      break;
  }
  if (holdsGil) {
    return {"holds_gil"_code, "is busy, and holds the GIL, at"};
  }
  return {
      "busy"_code,
      cat("is busy", thread.feature == Feature::None ? "" : cat(" in ", info(thread.feature).name),
          " at")};
}

Row livingRow(const Snapshot& snapshot, Rank rank) {
  const Status& status = *snapshot.status(rank);
  if (!status.waits.empty()) {
    const Wait& wait = status.waits.front();
    const LaneStatus* lane = status.lane(wait.callId.lane);
    return {.state = {"waits_elsewhere"_code,
                      cat("waits in ", info(wait.call->op).name,
                          lane != nullptr ? cat(" of group \"", lane->name, "\"") : "")},
            .stack = wait.call->site->stack};
  }
  const ThreadState* thread = snapshot.leadThread(rank);
  if (thread == nullptr || thread->stack.empty()) {
    return {.state = {"not_there_yet"_code, "has not reached this call"}};
  }
  return {.state = threadState(*thread, status.sample->holdsGil), .stack = thread->stack};
}

}  // namespace

Row absenceRow(const Snapshot& snapshot, Rank rank, Id laneId) {
  switch (snapshot.presence(rank)) {
    case Presence::Died:
      if (snapshot.hostLost(rank)) {
        return {.state = {"host_lost"_code, cat("is unreachable: its host has not answered for ",
                                                seconds(kHostLimit))}};
      }
      return {.state = {"vanished"_code, "ended without a word (killed, crashed or os._exit)"}};
    case Presence::Frozen:
      return {
          .state = {"frozen"_code, "is frozen: its host is up, but its process does not answer"}};
    case Presence::Unreachable:
      return {.state = {"unreachable"_code, "is unreachable: its host does not answer"}};
    case Presence::Unasked:
      return {.state = {"state_unknown"_code, "is in a state that is not known"}};
    case Presence::Answered:
    case Presence::Left:
      break;
  }
  const Status& status = *snapshot.status(rank);
  if (const std::optional<GpuFault>& fault = status.gpu.health.fault) {
    return {.state = {"gpu_failed"_code, cat("its GPU has failed: ", fault->text)},
            .stack = status.raised ? status.raised->stack : Stack{}};
  }
  if (!snapshot.departed(rank, laneId)) {
    return livingRow(snapshot, rank);
  }
  if (status.raised) {
    return {.state = status.raised->aborted
                         ? Sentence{"aborted"_code, "aborted the group"}
                         : Sentence{"raised"_code, "raised " + status.raised->text},
            .stack = status.raised->stack};
  }
  const LaneStatus* lane = status.lane(laneId);
  if (lane != nullptr && !lane->closedAt.empty()) {
    return {.state = {"destroyed"_code, "called destroy_process_group"}, .stack = lane->closedAt};
  }
  return {.state = status.exiting ? Sentence{"exited"_code, "exited"}
                                  : Sentence{"destroyed"_code, "destroyed the group"}};
}

const Ranks& Snapshot::members(Id lane) const {
  static const Ranks kNone;
  const auto found = lanes.find(lane);
  return found == lanes.end() ? kNone : *found->second;
}

Presence Snapshot::presence(Rank rank) const {
  const auto found = ranks.find(rank);
  return found == ranks.end() ? Presence::Unasked : found->second.presence;
}

const Status* Snapshot::status(Rank rank) const {
  const auto found = ranks.find(rank);
  return found == ranks.end() ? nullptr : found->second.status.get();
}

const LaneStatus* Snapshot::lane(Rank rank, Id lane) const {
  const Status* found = status(rank);
  return found != nullptr ? found->lane(lane) : nullptr;
}

CallPtr Snapshot::call(Rank rank, Id laneId, Seq seq) const {
  const LaneStatus* found = lane(rank, laneId);
  return found != nullptr ? found->call(seq) : nullptr;
}

const ThreadState* Snapshot::leadThread(Rank rank) const {
  const Status* found = status(rank);
  if (found == nullptr || !found->waits.empty() || !found->sample ||
      found->sample->threads.empty()) {
    return nullptr;
  }
  return &*std::ranges::max_element(found->sample->threads, {}, [](auto& thread) {
    return std::tuple(thread.blockedOn == BlockedOn::Gpu, thread.madeCalls, thread.main);
  });
}

std::string Snapshot::nameOf(Rank rank, const CallId& id) const {
  const LaneStatus* own = lane(rank, id.lane);
  const std::string group = own != nullptr ? own->name : "?";
  return id.p2p ? cat("group \"", group, "\"") : callName(group, id.number);
}

bool Snapshot::departed(Rank rank, Id laneId) const {
  if (presence(rank) == Presence::Left || presence(rank) == Presence::Died) {
    return true;
  }
  const Status* found = status(rank);
  const LaneStatus* own = lane(rank, laneId);
  return found != nullptr &&
         (found->exiting || (own != nullptr && own->stage != LaneStatus::Stage::Open) ||
          std::ranges::count(found->forgotten, laneId) != 0);
}

std::vector<Row> StuckCall::rows(Seq seq, const Ranks& except) const {
  std::vector<Row> rows;
  for (const Rank member : sorted(without(lane.members, except))) {
    if (CallPtr made = snapshot.call(member, lane.id, seq)) {
      addRow(rows, {.ranks = {member}, .call = std::move(made)});
    }
  }
  return rows;
}

std::vector<Row> StuckCall::callRows(const Ranks& except) const {
  if (!pending.callId.p2p) {
    return rows(seq(), except);
  }
  return contains(except, snapshot.self)
             ? std::vector<Row>{}
             : std::vector<Row>{{.ranks = {snapshot.self}, .call = pending.call}};
}

std::vector<Row> StuckCall::absences(const Ranks& absent) const {
  std::vector<Row> rows;
  for (const Rank rank : sorted(absent)) {
    Row row = absenceRow(snapshot, rank, lane.id);
    row.ranks = {rank};
    addRow(rows, std::move(row));
  }
  return rows;
}

Finding StuckCall::finding(Kind kind) const {
  Finding finding{.kind = kind, .group = lane.name};
  if (!pending.callId.p2p) {
    finding.seq = seq();
  }
  return finding;
}

}  // namespace checked_nccl
