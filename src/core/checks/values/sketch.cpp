#include "core/checks/values/sketch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <boost/integer.hpp>
#include <boost/mp11/algorithm.hpp>
#include <cstring>
#include <functional>
#include <limits>

#include "core/base/hash.hpp"

namespace checked_nccl {

// Reads a tensor's elements from the host's memory.

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <typename T>
double widen(T value) {
  return static_cast<double>(value);
}

inline double widen(BFloat16 value) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(value) << 16U);
}

/// Without branches, and without subnormal floats, which a thread can be set to flush.
[[gnu::always_inline]] inline double widen(Float16 value) {
  const auto bits = static_cast<std::int32_t>(value);
  const std::int32_t magnitude = bits & 0x7FFF;
  const std::int32_t special = (0x7BFF - magnitude) >> 31;
  const std::int32_t subnormal = (magnitude - 0x400) >> 31;
  const std::int32_t normal = ((magnitude << 13) + (112 << 23)) | (special & 0x7F800000);
  const auto small = std::bit_cast<std::int32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>((small & subnormal) | (normal & ~subnormal) |
                              ((bits & 0x8000) << 16));
}

template <typename T>
T load(const std::byte* row, std::size_t column) {
  T value;
  std::memcpy(&value, row + column * sizeof(T), sizeof(T));
  return value;
}

/// The unsigned integer that is as wide as `T`.
template <typename T>
using WordOf = typename boost::uint_t<8 * sizeof(T)>::exact;

/// Calls `use` with a value of the element's type.
template <typename Use>
auto withTypeOf(Element element, Use use) {
  using Types = std::tuple<Float16, BFloat16, float, double, std::uint8_t, std::int8_t,
                           std::int16_t, std::int32_t, std::int64_t>;
  return boost::mp11::mp_with_index<std::tuple_size_v<Types>>(
      static_cast<std::size_t>(element),
      [&](auto index) { return use(std::tuple_element_t<index, Types>{}); });
}
namespace {

constexpr auto kSignShifts = [] {
  std::array<std::uint64_t, kColumns> shifts{};
  for (std::size_t column = 0; column < kColumns; ++column) {
    shifts[column] = 63 - column;
  }
  return shifts;
}();

/// Odd, so that no change of a word is lost in the product.
constexpr std::uint32_t weightOf(std::uint64_t signs) {
  return static_cast<std::uint32_t>(signs) | 1U;
}

template <typename T>
struct ValuePass {
  using Item = T;
  std::array<double, kColumns> sums{};
  std::array<double, kColumns> squares{};

  [[gnu::always_inline]] void add(const std::byte* __restrict row, std::uint64_t signs) {
    for (std::size_t column = 0; column < kColumns; ++column) {
      const double value = widen(load<T>(row, column));
      const std::uint64_t sign = (signs << kSignShifts[column]) & (1ULL << 63U);
      sums[column] += std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) ^ sign);
      squares[column] += value * value;
    }
  }
  Sketch sketch() const { return {{sums.begin(), sums.end()}, {squares.begin(), squares.end()}}; }
};

template <typename T>
struct WordPass {
  using Item = T;
  std::array<std::uint64_t, kColumns> words{};

  [[gnu::always_inline]] void add(const std::byte* __restrict row, std::uint64_t signs) {
    const std::uint32_t weight = weightOf(signs);
    for (std::size_t column = 0; column < kColumns; ++column) {
      words[column] += std::uint64_t{weight} * load<T>(row, column);
    }
  }
  Sketch sketch() const { return {.words = {words.begin(), words.end()}}; }
};

/// Reading the memory is most of the cost, so this is little slower than either of its parts.
template <typename T, typename Word>
struct BothPasses {
  using Item = T;
  ValuePass<T> values;
  WordPass<Word> words;

  [[gnu::always_inline]] void add(const std::byte* __restrict row, std::uint64_t signs) {
    values.add(row, signs);
    words.add(row, signs);
  }
  Sketch sketch() const {
    Sketch both = values.sketch();
    both.words = words.sketch().words;
    return both;
  }
};

template <typename Pass>
[[gnu::always_inline]] inline Sketch scanRows(const std::byte* data, std::size_t count,
                                              std::uint64_t salt) {
  constexpr std::size_t kRowBytes = kColumns * sizeof(typename Pass::Item);
  Pass pass;
  const std::size_t rows = count / kColumns;
  for (std::size_t row = 0; row < rows; ++row) {
    pass.add(data + row * kRowBytes, rowSigns(salt, row));
  }
  if (count % kColumns != 0) {
    std::array<std::byte, kRowBytes> padded{};
    std::copy_n(data + rows * kRowBytes, count % kColumns * sizeof(typename Pass::Item),
                padded.begin());
    pass.add(padded.data(), rowSigns(salt, rows));
  }
  return pass.sketch();
}

#ifdef __x86_64__
template <typename Pass>
[[gnu::target("avx2")]] Sketch scanWide(const std::byte* data, std::size_t count,
                                        std::uint64_t salt) {
  return scanRows<Pass>(data, count, salt);
}
#endif

template <typename Pass>
Sketch scan(const void* data, std::size_t count, std::uint64_t salt) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return scanWide<Pass>(static_cast<const std::byte*>(data), count, salt);
  }
#endif
  return scanRows<Pass>(static_cast<const std::byte*>(data), count, salt);
}

template <typename T, typename Word>
Sketch scanValues(const void* data, std::size_t count, std::uint64_t salt, bool withWords) {
  return withWords ? scan<BothPasses<T, Word>>(data, count, salt)
                   : scan<ValuePass<T>>(data, count, salt);
}

template <typename T>
void addColumns(std::vector<T>& total, const std::vector<T>& more) {
  total.resize(std::max(total.size(), more.size()));
  std::transform(more.begin(), more.end(), total.begin(), total.begin(), std::plus{});
}

template <typename Word, typename T = void>
void addRows(const Rows& rows, void* wordSums, void* valueSums) {
  using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;
  constexpr auto kCount = static_cast<std::size_t>(kSummaryColumns);
  Word* __restrict words = static_cast<Word*>(wordSums);
  Sum* __restrict values = static_cast<Sum*>(valueSums);
  for (std::size_t row = 0; row < rows.count; ++row) {
    const std::byte* __restrict data =
        static_cast<const std::byte*>(rows.data) + row * kCount * sizeof(Word);
    for (std::size_t column = 0; column < kCount; ++column) {
      words[column] += load<Word>(data, column);
      if constexpr (!std::is_void_v<T>) {
        values[column] += static_cast<Sum>(widen(load<T>(data, column)));
      }
    }
  }
}

}  // namespace

std::vector<double> valuesIn(std::string_view bytes, Element element) {
  return withTypeOf(element, [&]<typename T>(T) {
    std::vector<double> values(bytes.size() / sizeof(T));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = widen(load<T>(reinterpret_cast<const std::byte*>(bytes.data()), i));
    }
    return values;
  });
}

std::uint64_t rowSigns(std::uint64_t salt, std::uint64_t row) {
  // Output number `row` of a SplitMix64 generator, with 2^40 outputs set aside for each salt.
  std::uint64_t bits = ((salt << 40U) + row + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

std::uint32_t rowWeight(std::uint64_t salt, std::uint64_t row) {
  return weightOf(rowSigns(salt, row));
}

void Sketch::addValues(const void* data, std::size_t count, Element element, std::uint64_t salt,
                       bool withWords) {
  add(withTypeOf(element, [&]<typename T>(T) {
    return scanValues<T, WordOf<T>>(data, count, salt, withWords);
  }));
  rows += (count + kColumns - 1) / kColumns;
}

void Sketch::addWords(const void* data, std::size_t count, std::size_t wordBytes,
                      std::uint64_t salt) {
  constexpr std::array kScans = {scan<WordPass<std::uint8_t>>, scan<WordPass<std::uint16_t>>,
                                 scan<WordPass<std::uint32_t>>, scan<WordPass<std::uint64_t>>};
  add(kScans.at(static_cast<std::size_t>(std::countr_zero(wordBytes)))(data, count, salt));
}

Sketch Sketch::times(double factor) const {
  Sketch scaled = *this;
  std::ranges::for_each(scaled.sums, [&](double& sum) { sum *= factor; });
  std::ranges::for_each(scaled.squares, [&](double& square) { square *= factor * factor; });
  return scaled;
}

void Sketch::add(const Sketch& other) {
  addColumns(sums, other.sums);
  addColumns(squares, other.squares);
  addColumns(words, other.words);
  rows += other.rows;
}

std::uint64_t Sketch::checksum() const { return hashOf(words); }

Arithmetic arithmeticOf(Element element) {
  using Float = std::numeric_limits<float>;
  constexpr auto kFloats = std::to_array<Arithmetic>(
      {{.roundoff = 0x1p-11, .tiny = 0x1p-24, .largest = 65504},
       {.roundoff = 0x1p-8, .tiny = Float::min(), .largest = Float::max()},
       {.roundoff = 0x1p-24, .tiny = Float::min(), .largest = Float::max()},
       // Below this `tiny`, the squares in a sketch underflow.
       {.roundoff = 0x1p-53, .tiny = 1e-150, .largest = std::numeric_limits<double>::max()}});
  const auto bits = withTypeOf(element, []<typename T>(T) { return 8 * int{sizeof(T)}; });
  return element <= Element::Float64 ? kFloats.at(static_cast<std::size_t>(element))
                                     : Arithmetic{.integerBits = bits};
}

void addToColumnSums(const Rows& rows, void* wordSums, void* valueSums) {
  constexpr std::array kOfWords = {addRows<std::uint8_t>, addRows<std::uint16_t>,
                                   addRows<std::uint32_t>, addRows<std::uint64_t>};
  if (rows.element) {
    withTypeOf(*rows.element,
               [&]<typename T>(T) { addRows<WordOf<T>, T>(rows, wordSums, valueSums); });
  } else {
    kOfWords.at(static_cast<std::size_t>(std::countr_zero(rows.elementBytes)))(rows, wordSums,
                                                                               valueSums);
  }
}

}  // namespace checked_nccl
