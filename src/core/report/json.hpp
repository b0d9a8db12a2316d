#pragma once

// What the JSON of reports and traces has in common.

#include <nlohmann/json.hpp>

#include "core/call/site.hpp"

namespace checked_nccl {

using Json = nlohmann::ordered_json;

inline Json toJson(const Stack& stack) {
  Json frames = Json::array();
  for (const Frame& frame : stack) {
    frames.push_back({{"file", frame.file},
                      {"line", frame.line},
                      {"function", frame.function},
                      {"library", frame.library}});
  }
  return frames;
}

/// In ASCII, with broken UTF-8 replaced.
inline std::string dump(const Json& json, int indent) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

}  // namespace checked_nccl
