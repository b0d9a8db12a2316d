#pragma once

// What one rank tells of the values in a call. docs/values.md derives the checks made on it.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/call/call.hpp"

namespace checked_nccl {

inline constexpr std::size_t kColumns = 64;

enum class Element : std::uint8_t {
  Float16,
  BFloat16,
  Float32,
  Float64,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
};

/// Each list has one entry for each column, or none where it was not taken.
struct Sketch {
  std::vector<double> sums;          ///< Sums of the values, each under a sign.
  std::vector<double> squares;       ///< Sums of the squared values.
  std::vector<std::uint64_t> words;  ///< Sums of the bits times odd weights, modulo 2^64.
  std::uint64_t rows = 0;            ///< How many rows went into `sums`.

  /// Adds an array. Arrays with different `salt` get unrelated weights. `withWords` does
  /// `addWords` in the same pass, with a word for each element.
  void addValues(const void* data, std::size_t count, Element element, std::uint64_t salt,
                 bool withWords = false);
  void addWords(const void* data, std::size_t count, std::size_t wordBytes, std::uint64_t salt);

  /// The sketch of the same floating-point values, each multiplied by `factor`.
  Sketch times(double factor) const;

  /// Adds the sketch of other arrays.
  void add(const Sketch& other);

  /// A hash of `words`.
  std::uint64_t checksum() const;
};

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
  NonFinite nonFiniteInput;
  NonFinite nonFiniteOutput;
  std::vector<std::string> parameters;  ///< Under DDP, those whose gradients are not finite.
  std::optional<std::uint64_t> copy;    ///< The checksum of an all_reduce's result.

  std::vector<Piece> sent;
  std::vector<Piece> received;

  std::string touched;     ///< "tensor", "input" or "output", if that changed before the launch.
  bool rewritten = false;  ///< The tensor's storage was written while the operation ran.
};
using SummaryPtr = std::shared_ptr<const ValueSummary>;

}  // namespace checked_nccl
