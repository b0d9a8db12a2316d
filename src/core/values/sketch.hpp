#pragma once

// Small linear summaries of large arrays. An array is read as rows of kColumns elements, and each
// column is added up under pseudo-random weights that depend on the row.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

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

/// The elements that lie in `bytes`.
std::vector<double> valuesIn(std::string_view bytes, Element element);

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

/// Bit `j` says whether column `j` of this row is negated.
std::uint64_t rowSigns(std::uint64_t salt, std::uint64_t row);
std::uint32_t rowWeight(std::uint64_t salt, std::uint64_t row);

}  // namespace checked_nccl
