#pragma once

// Small pieces of wording that every message shares.

#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/types.hpp"

namespace checked_nccl {

template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += cat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

inline std::string hex(std::uint64_t value) { return cat(std::hex, value); }

/// "[3, 4]"
template <typename Range>
std::string bracketed(const Range& items) {
  return "[" + join(items) + "]";
}

/// "a, b, c and 5 more"
std::string joinSome(const std::vector<std::string>& items, std::size_t most);

/// "rank 2" or "ranks 0-1,3". A long list is cut short and counted.
std::string rankList(Ranks ranks);

/// The verb form that agrees with `rankList(ranks)`.
inline const char* agree(const Ranks& ranks, const char* one, const char* many) {
  return ranks.size() == 1 ? one : many;
}

/// "1 call" or "3 calls"
std::string counted(std::uint64_t count, std::string_view noun);

/// "0.5 s" or "600 s"
std::string seconds(Time duration);

std::string_view baseName(std::string_view path);

inline std::string_view firstLine(std::string_view text) { return text.substr(0, text.find('\n')); }

/// Escapes control characters and broken UTF-8, so that a label, path or exception message can
/// neither drive a terminal nor forge a line of a report.
std::string printable(std::string_view text);

/// Names a kind of sentence, for programs. Codes never change, and docs/evidence.md lists them.
struct Code {
  std::string_view name;

  bool operator==(const Code&) const = default;
};

consteval Code operator""_code(const char* name, std::size_t size) { return {{name, size}}; }

/// The code of a whole warning or notice. docs/reference.md lists these.
consteval Code operator""_finding(const char* name, std::size_t size) { return {{name, size}}; }

/// A sentence of a report: a rank's state, a note or a help.
struct Sentence {
  Code code;
  std::string text;
};

}  // namespace checked_nccl
