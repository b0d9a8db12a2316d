// An overview as text and as JSON.

#include "core/diagnosis/overview.hpp"
#include "core/report/json.hpp"
#include "core/report/report.hpp"

namespace checked_nccl {
namespace {

constexpr int kOverviewFormat = 1;

std::string clipped(const std::string& text, std::size_t width) {
  return printable(text.size() > width ? text.substr(0, width - 3) + "..." : text);
}

std::string lineOf(const Stack& stack) {
  const auto own = std::ranges::find(stack, false, &Frame::library);
  return stack.empty()          ? ""
         : own == stack.begin() ? cat(place(*own), " in ", own->function)
                                : fullPlace(stack);
}

std::string callsOf(const Activity& activity) {
  const std::string& name = activity.groups.begin()->second;
  if (activity.groups.size() > 1) {
    return counted(activity.groups.size(), "group");
  }
  if (activity.seqs && activity.seqs->first != activity.seqs->second) {
    return cat("calls ", activity.seqs->first, "-", activity.seqs->second, " of group \"", name,
               "\"");
  }
  return callName(name, activity.seqs ? std::optional(activity.seqs->first) : std::nullopt);
}

std::string stateOf(const Activity& activity) {
  const Row& row = activity.row;
  if (!row.call) {
    return row.state.text;
  }
  const Code code = row.state.code;
  if (code == "gpu_not_there"_code) {
    return cat(agree(row.ranks, "its GPU has", "their GPUs have"), " not reached ",
               callsOf(activity));
  }
  const char* verb = code == "call_runs"_code ? agree(row.ranks, "is", "are")
                     : code == "gpu_waits"_code
                         ? agree(row.ranks, "its GPU waits", "their GPUs wait")
                     : code == "polls"_code ? agree(row.ranks, "polls", "poll")
                                            : agree(row.ranks, "waits", "wait");
  return cat(verb, activity.awaited.empty() ? "" : " for " + rankList(activity.awaited), " in ",
             callsOf(activity));
}

std::string argumentsOf(const Activity& activity) {
  const Call& call = *activity.row.call;
  return activity.sameCall ? spell(call).text : cat(info(call.op).name, "(...)");
}

std::string lengthOf(const std::pair<Time, Time>& times) {
  const auto [least, most] = times;
  return most - least < std::max<Time>(std::chrono::seconds(1), most / 10)
             ? seconds(most)
             : cat(seconds(least), " to ", seconds(most));
}

std::vector<std::string> linesOf(const Activity& activity, const JobStatus& jobStatus) {
  constexpr std::size_t kWidestArguments = 48;
  const Row& row = activity.row;
  const std::string line = lineOf(row.stack);
  const std::string time = activity.times ? lengthOf(*activity.times) : "";
  std::vector<std::string> details;
  if (activity.times && !row.call) {
    details.push_back(time + " since the last call");
  }
  const auto process = std::ranges::find(jobStatus.processes, row.ranks.front(), &Process::rank);
  if (process != jobStatus.processes.end()) {
    details.push_back(cat(row.ranks.size() > 1 ? cat("rank ", process->rank, " is ") : "", "pid ",
                          process->pid, " on ", process->host));
  }
  const bool leadsToLine = line.empty() || row.state.text.ends_with(" at");
  std::vector lines = {cat(row.state.text, leadsToLine ? " " : " at ", line)};
  if (row.call) {
    lines = {
        cat(stateOf(activity), ", made ", time, " ago"),
        cat(clipped(argumentsOf(activity), kWidestArguments), line.empty() ? "" : " at ", line)};
  }
  if (!row.call || !activity.gpuWork.empty()) {
    lines.push_back(join(details, "; "));
  }
  if (!activity.gpuWork.empty()) {
    lines.push_back(activity.gpuWork);
  }
  return lines;
}

/// Of all ranks and lanes, each kind of row once.
std::vector<CoverageRow> coverageOf(const JobStatus& jobStatus) {
  std::map<std::tuple<Check, bool, std::string>, CoverageRow> kinds;
  for (const auto& [rank, entry] : jobStatus.snapshot.ranks) {
    for (const LaneStatus& lane :
         entry.status ? std::span(entry.status->lanes) : std::span<const LaneStatus>()) {
      for (const CoverageRow& row : lane.coverage) {
        const auto [kind, fresh] = kinds.try_emplace({row.check, row.on, row.why}, row);
        kind->second.skipped += fresh ? 0 : row.skipped;
      }
    }
  }
  std::vector<CoverageRow> rows;
  std::ranges::transform(kinds, std::back_inserter(rows),
                         [](const auto& kind) { return kind.second; });
  return rows;
}

std::string layOutOverview(const Overview& overview, const JobStatus& jobStatus) {
  constexpr std::size_t kMostActivities = 6;
  constexpr std::size_t kWidestRanks = 24;
  constexpr std::size_t kWidestLine = 120;
  const std::span shown(overview.activities.data(),
                        std::min(overview.activities.size(), kMostActivities));
  std::size_t margin = 0;
  for (const Activity& activity : shown) {
    margin = std::max(margin, std::min(rankList(activity.row.ranks).size(), kWidestRanks) + 5);
  }
  std::vector<std::string> lines = {
      jobStatus.job == 0
          ? "a job that is starting"
          : cat("job ", hex(jobStatus.job), ": ", counted(jobStatus.snapshot.ranks.size(), "rank"),
                " on ", counted(jobStatus.hosts, "host"),
                jobStatus.enforced ? "" : ", only observed"),
      overview.summary, ""};
  for (const Activity& activity : shown) {
    std::string lead = cat("  ", rankList(activity.row.ranks), "   ");
    for (const std::string& line : linesOf(activity, jobStatus)) {
      lead.resize(std::max(lead.size(), margin), ' ');
      lines.push_back(std::exchange(lead, {}) + line);
    }
  }
  Ranks rest;
  for (const Activity& activity : std::span(overview.activities).subspan(shown.size())) {
    append(rest, activity.row.ranks);
  }
  if (!rest.empty()) {
    lines.push_back(cat("  ", rankList(rest), " at ",
                        counted(overview.activities.size() - shown.size(), "other place"),
                        " (--json)"));
  }
  if (!overview.errors.empty()) {
    append(lines, {"", overview.errors.front()});
  }
  constexpr std::size_t kMostCoverageLines = 3;
  std::vector<std::string> coverage = describe(coverageOf(jobStatus));
  coverage.resize(std::min(coverage.size(), kMostCoverageLines));
  lines.emplace_back();
  append(lines, coverage);
  for (std::string& line : lines) {
    line = clipped(line.erase(line.find_last_not_of(' ') + 1), kWidestLine);
  }
  return join(lines, "\n");
}

Json activityToJson(const Activity& activity) {
  const Row& row = activity.row;
  const auto& [seqs, times] = std::tie(activity.seqs, activity.times);
  const bool oneGroup = activity.groups.size() == 1;
  return {{"ranks", row.ranks},
          {"state", stateOf(activity)},
          {"state_code", row.state.code.name},
          {"op", row.call ? Json(info(row.call->op).name) : Json()},
          {"call", row.call ? Json(argumentsOf(activity)) : Json()},
          {"group", oneGroup ? Json(activity.groups.begin()->second) : Json()},
          {"seq", oneGroup && seqs && seqs->first == seqs->second ? Json(seqs->first) : Json()},
          {"stack", toJson(row.stack)},
          {"gpu_work", activity.gpuWork.empty() ? Json() : Json(activity.gpuWork)},
          {"waits_for", activity.awaited},
          {"min_s", times ? Json(inSeconds(times->first)) : Json()},
          {"max_s", times ? Json(inSeconds(times->second)) : Json()}};
}

Json waitingOf(const Status& status) {
  Json groups = Json::array();
  for (const LaneStatus& lane : status.lanes) {
    if (lane.pace) {
      groups.push_back({{"id", hex(lane.id)}, {"name", lane.name}, {"size", lane.pace->members}});
      groups.back().update(toJson(lane.pace->waits));
    }
  }
  return {{"rank", status.rank}, {"groups", groups}};
}

}  // namespace

std::string renderOverview(const JobStatus& jobStatus) {
  const Overview overview = overviewOf(jobStatus);
  Json json = {{"format", kOverviewFormat},
               {"job", hex(jobStatus.job)},
               {"rank", jobStatus.snapshot.self},
               {"world_size", jobStatus.snapshot.ranks.size()},
               {"hosts", jobStatus.hosts},
               {"observed", !jobStatus.enforced},
               {"time", utc(jobStatus.sinceEpoch)},
               {"summary", overview.summary},
               {"text", layOutOverview(overview, jobStatus)},
               {"held_up_by", overview.heldUpBy},
               {"silent", overview.silent},
               {"errors", overview.errors},
               {"coverage", listOf(coverageOf(jobStatus), [](auto& row) { return toJson(row); })},
               {"rows", listOf(overview.activities, activityToJson)},
               {"waits", Json::array()},
               {"processes", toJson(jobStatus.processes)},
               {"waiting", Json::array()}};
  for (const auto& [awaited, waiters] : overview.waiters) {
    json["waits"].push_back({{"ranks", waiters}, {"for", awaited}});
  }
  for (const auto& [rank, entry] : jobStatus.snapshot.ranks) {
    if (entry.presence == Presence::Answered) {
      json["waiting"].push_back(waitingOf(*entry.status));
    }
  }
  return dump(json, -1);
}

}  // namespace checked_nccl
