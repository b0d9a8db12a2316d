#pragma once

// What one rank tells of the values in a call. docs/values.md derives the checks made on it.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/call/call.hpp"
#include "core/values/sketch.hpp"

namespace checked_nccl {

struct ValueChecks {
  bool finite = false;
  bool result = false;
  bool untouched = false;
  std::uint64_t every = 1;  ///< One call in this many is checked.

  bool any() const { return finite || result || untouched; }
};

/// How a reduction's result follows from its inputs, where it is linear in them.
struct Arithmetic {
  double factor = 1;    ///< The result is the sum times this.
  double roundoff = 0;  ///< The relative error of one operation; 0 for integers.
  double tiny = 0;      ///< What one operation can lose by underflow.
  double largest = 0;
  int integerBits = 0;  ///< Integers are summed modulo 2 to this power.
};
Arithmetic arithmeticOf(Element element);

struct NonFinite {
  std::int64_t nans = 0;
  std::int64_t infinities = 0;
  std::int64_t first = 0;  ///< An index into the flattened tensors.
  std::int64_t total = 0;

  bool any() const { return nans + infinities != 0; }
};

/// The checksum of data that is only moved.
struct Piece {
  Rank peer = kAnyRank;  ///< The data's receiver, with kAnyRank for all; or its sender.
  std::uint64_t checksum = 0;
};

struct ValueSummary {
  CallPtr call;
  ValueChecks checks;
  bool scaled = false;  ///< A GradScaler is in the middle of a step, and expects overflows.

  std::optional<Arithmetic> arithmetic;  ///< Present for sums.
  Sketch input;
  Sketch output;
  NonFinite inputFlaws;
  NonFinite outputFlaws;
  std::vector<std::string> parameters;  ///< Under DDP, those whose gradients are not finite.
  std::optional<std::uint64_t> copy;    ///< The checksum of an all_reduce's result.

  std::vector<Piece> sent;
  std::vector<Piece> received;

  std::string touched;     ///< "tensor", "input" or "output", if that changed before the launch.
  bool rewritten = false;  ///< The tensor's storage was written while the operation ran.
};
using SummaryPtr = std::shared_ptr<const ValueSummary>;

}  // namespace checked_nccl
