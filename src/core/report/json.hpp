#pragma once

// What the JSON of reports and traces has in common.

#include <nlohmann/json.hpp>

#include "core/report/coverage.hpp"
#include "core/report/report.hpp"
#include "core/report/trace.hpp"

namespace checked_nccl {

using Json = nlohmann::ordered_json;

/// An array of what `convert` makes of each item.
template <typename Items, typename Convert>
Json listOf(const Items& items, Convert convert) {
  Json list = Json::array();
  for (const auto& item : items) {
    list.push_back(std::invoke(convert, item));
  }
  return list;
}

inline Json toJson(const Stack& stack) {
  return listOf(stack, [](const Frame& frame) -> Json {
    const auto& [file, line, function] = std::tie(frame.file, frame.line, frame.function);
    return {{"file", file}, {"line", line}, {"function", function}, {"library", frame.library}};
  });
}

inline Json toJson(const std::vector<Process>& processes) {
  return listOf(processes, [](const Process& process) -> Json {
    return {{"rank", process.rank}, {"host", process.host}, {"pid", process.pid}};
  });
}

inline double inSeconds(Time time) { return std::chrono::duration<double>(time).count(); }

inline Json toJson(const Waiting& waiting) {
  Json sites = Json::array();
  for (const auto& [where, op, time, calls] : waiting.sites) {
    sites.push_back(
        {{"place", where}, {"op", info(op).name}, {"seconds", inSeconds(time)}, {"calls", calls}});
  }
  return {
      {"span_s", inSeconds(waiting.span)}, {"total_s", inSeconds(waiting.total)}, {"sites", sites}};
}

inline Json toJson(const Waits& waits) {
  return {{"waiting", toJson(waits.onHost)},
          {"gpu_waiting", toJson(waits.onGpu)},
          {"peers", waits.peers}};
}

inline Json toJson(const CoverageRow& row) {
  return {{"check", name(row.check)}, {"on", row.on},
          {"why", row.why},           {"since", row.why.empty() ? Json() : Json(row.since)},
          {"skipped", row.skipped},   {"failed", row.failed}};
}

/// Null for nothing.
template <typename Value>
Json orNull(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

/// In ASCII, with broken UTF-8 replaced.
inline std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

}  // namespace checked_nccl
