#pragma once

// The loops and branches of a Python file. They tell a rank that has left a loop from one that has
// only taken a branch inside it.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace checked_nccl {

/// A statement that decides whether, or how often, the lines from `first` to `last` run.
struct Clause {
  enum class Type : std::uint8_t {
    Loop,
    Branch,  ///< An `if`, `elif`, `else`, `except` or `case`.
    Guard,   ///< An earlier `if` that ends in `return`, `continue` or `break`.
  };

  Type type = Type::Loop;
  int first = 0;
  int last = 0;
  std::string text;  ///< "if rank == 0"
  int escape = 0;    ///< Of a loop: a line by which a turn or the whole loop can be cut short.

  bool holds(int line) const { return first <= line && line <= last; }
};

class ControlFlow {
 public:
  explicit ControlFlow(std::string_view source);

  /// The clauses that govern a line within its function, innermost first.
  std::vector<Clause> around(int line) const;

 private:
  /// A logical line, without its comments, and with each run of spaces as one.
  struct Statement {
    int line = 0;
    int last = 0;
    std::size_t indent = 0;
    std::string text;
  };

  std::size_t endOfBody(std::size_t header) const;
  int escapeFrom(std::size_t loop) const;
  std::string branchText(std::size_t header) const;

  std::vector<Statement> statements_;
};

}  // namespace checked_nccl
