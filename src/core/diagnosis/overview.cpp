#include "core/diagnosis/overview.hpp"

#include <set>

#include "core/diagnosis/gpus.hpp"

namespace checked_nccl {
namespace {

/// A call that is younger shows only that the job is running.
constexpr Time kNotableWait = std::chrono::seconds(1);

Snapshot withLanes(const JobStatus& jobStatus) {
  Snapshot snapshot = jobStatus.snapshot;
  for (const auto& [id, members] : jobStatus.members) {
    snapshot.lanes[id] = &members;
  }
  for (const auto& [rank, entry] : snapshot.ranks) {
    for (std::size_t i = 0; entry.status && i < entry.status->lanes.size(); ++i) {
      if (const LaneStatus& lane = entry.status->lanes[i]; !lane.members.empty()) {
        snapshot.lanes.emplace(lane.id, &lane.members);
      }
    }
  }
  return snapshot;
}

Activity inCall(const Snapshot& snapshot, Rank rank, const Wait& wait, Ranks awaited) {
  Activity activity{.row = edgeRow(snapshot, rank, wait, awaited), .awaited = std::move(awaited)};
  // Its words are found once the ranks are folded.
  activity.row.state = {activity.awaited.empty() ? "call_runs"_code : activity.row.state.code};
  activity.row.stack = wait.call->site->stack;
  const Status& status = *snapshot.status(rank);
  const LaneStatus* lane = status.lane(wait.callId.lane);
  activity.groups[wait.callId.lane] = lane != nullptr ? lane->name : "?";
  if (!wait.callId.p2p) {
    activity.seqs = {wait.callId.number, wait.callId.number};
  }
  activity.times = {status.now - wait.submitted, status.now - wait.submitted};
  return activity;
}

/// Of a rank's threads and its GPU, the first that is held up.
std::optional<Activity> blocked(const Snapshot& snapshot, Delays& delays, Rank rank) {
  const Status& status = *snapshot.status(rank);
  const std::span<const Wait> onGpu = status.oldestLaunch();
  for (const std::span<const Wait> waits : {std::span(status.waits), onGpu}) {
    for (const Wait& wait : waits) {
      if (Ranks awaited = without(delays.of(rank, wait), {rank}); !awaited.empty()) {
        return inCall(snapshot, rank, wait, std::move(awaited));
      }
    }
  }
  if (!status.waits.empty()) {
    return inCall(snapshot, rank, status.waits.front(), {});
  }
  if (!onGpu.empty() && status.now >= onGpu.front().submitted + kNotableWait) {
    return inCall(snapshot, rank, onGpu.front(), {});
  }
  return std::nullopt;
}

Activity activityOf(const Snapshot& snapshot, Delays& delays, Rank rank) {
  if (snapshot.presence(rank) != Presence::Answered) {
    return {.row = absenceRow(snapshot, rank, 0)};
  }
  const Status& status = *snapshot.status(rank);
  const std::optional<GpuWork> work = delays.gpuWorkOf(rank);
  const std::string queued =
      work ? cat(status.gpu.health.device, ": ", describe(status, *work)) : "";
  if (work && work->before != nullptr) {
    Activity activity = inCall(snapshot, rank, *work->before, {});
    activity.row.state.code = "gpu_not_there"_code;
    activity.gpuWork = queued;
    return activity;
  }
  if (std::optional<Activity> activity = blocked(snapshot, delays, rank)) {
    return std::move(*activity);
  }
  Activity activity{.row = absenceRow(snapshot, rank, 0), .gpuWork = queued};
  const Pace* latest = latestPace(status);
  if (latest != nullptr) {
    activity.times = {status.now - latest->lastAt, status.now - latest->lastAt};
  }
  if (activity.row.state.code == "not_there_yet"_code) {
    activity.row = {
        .state = {"between_calls"_code,
                  latest != nullptr ? cat("has made its ", info(latest->last->op).name, " at")
                                    : "has made no call yet"},
        .stack = latest != nullptr ? latest->last->site->stack : Stack{}};
  }
  return activity;
}

template <typename Value>
void widen(std::optional<std::pair<Value, Value>>& range,
           const std::optional<std::pair<Value, Value>>& other) {
  if (range && other) {
    range = {std::min(range->first, other->first), std::max(range->second, other->second)};
  }
}

void fold(Activity& into, const Activity& other) {
  append(into.row.ranks, other.row.ranks);
  into.sameCall = into.sameCall &&
                  (!into.row.call || spell(*into.row.call).text == spell(*other.row.call).text);
  into.groups.insert(other.groups.begin(), other.groups.end());
  widen(into.seqs, other.seqs);
  widen(into.times, other.times);
}

std::string summarise(const Overview& overview) {
  Ranks waiting;
  Ranks running;
  Time longest{};
  for (const Activity& activity : overview.activities) {
    if (activity.row.call && activity.times && activity.times->second >= kNotableWait) {
      append(activity.awaited.empty() ? running : waiting, activity.row.ranks);
      longest = std::max(longest, activity.times->second);
    }
  }
  std::vector<std::string> parts;
  if (!waiting.empty()) {
    parts.push_back(cat(
        rankList(waiting), agree(waiting, " has", " have"), " waited up to ", seconds(longest),
        " for ",
        overview.heldUpBy.empty() ? "ranks that are waiting too" : rankList(overview.heldUpBy)));
  } else if (!running.empty()) {
    parts.push_back(cat(rankList(running), agree(running, " is", " are"),
                        " in a call that all have made, since ", seconds(longest), " ago"));
  }
  if (!overview.silent.empty()) {
    parts.push_back(rankList(overview.silent) + agree(overview.silent, " is", " are") + " silent");
  }
  if (!overview.errors.empty()) {
    parts.emplace_back("a group has a finding");
  }
  return parts.empty() ? "no rank has been in a call for as long as a second" : join(parts, "; ");
}

}  // namespace

const Pace* latestPace(const Status& status) {
  const Pace* latest = nullptr;
  for (const LaneStatus& lane : status.lanes) {
    if (lane.pace && lane.pace->last && (latest == nullptr || lane.pace->lastAt > latest->lastAt)) {
      latest = &*lane.pace;
    }
  }
  return latest;
}

Overview overviewOf(const JobStatus& jobStatus) {
  const Snapshot snapshot = withLanes(jobStatus);
  Delays delays(snapshot);
  Overview overview;
  std::map<Rank, Activity> byRank;
  std::set<std::string> errors;
  for (const auto& [rank, entry] : snapshot.ranks) {
    Activity& activity = byRank[rank] = activityOf(snapshot, delays, rank);
    activity.row.ranks = {rank};
    if (!activity.awaited.empty()) {
      overview.waiters[activity.awaited].push_back(rank);
    }
    if (snapshot.silent(rank)) {
      overview.silent.push_back(rank);
    }
    for (std::size_t i = 0; entry.status && i < entry.status->lanes.size(); ++i) {
      if (const ReportPtr& failure = entry.status->lanes[i].failure) {
        errors.emplace(firstLine(failure->text));
      }
    }
  }
  overview.errors.assign(errors.begin(), errors.end());
  std::set<Rank> holders;
  for (const auto& [awaited, waiters] : overview.waiters) {
    std::ranges::copy_if(awaited, std::inserter(holders, holders.end()), [&](Rank rank) {
      return !byRank.contains(rank) || byRank.at(rank).awaited.empty();
    });
  }
  overview.heldUpBy.assign(holders.begin(), holders.end());

  using Key = std::tuple<int, std::string, std::string_view, std::string>;
  std::map<Key, std::pair<Activity, std::set<Rank>>> folded;
  for (const auto& [rank, activity] : byRank) {
    const Row& row = activity.row;
    const int tier = holders.contains(rank)                          ? 0
                     : snapshot.presence(rank) != Presence::Answered ? 1
                                                                     : 2;
    const Key key{tier, cat(row.state.code.name, row.state.text),
                  row.call ? info(row.call->op).name : "", fullPlace(row.stack)};
    const auto [entry, fresh] = folded.try_emplace(key, activity, std::set<Rank>{});
    if (!fresh) {
      fold(entry->second.first, activity);
    }
    entry->second.second.insert(activity.awaited.begin(), activity.awaited.end());
  }
  std::multimap<std::pair<int, std::ptrdiff_t>, Activity*> ordered;
  for (auto& [key, entry] : folded) {
    auto& [activity, awaited] = entry;
    activity.awaited.assign(awaited.begin(), awaited.end());
    ordered.emplace(std::pair(std::get<0>(key), -std::ssize(activity.row.ranks)), &activity);
  }
  for (const auto& [order, activity] : ordered) {
    overview.activities.push_back(std::move(*activity));
  }
  overview.summary = jobStatus.job == 0 ? cat("rank ", snapshot.self, " waits for the job to form")
                                        : summarise(overview);
  return overview;
}

}  // namespace checked_nccl
