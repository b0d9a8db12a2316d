#pragma once

#include <string>
#include <string_view>

namespace checked_nccl {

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
