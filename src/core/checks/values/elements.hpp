#pragma once

// Reads a tensor's elements from the host's memory.

#include <bit>
#include <boost/integer.hpp>
#include <boost/mp11/algorithm.hpp>
#include <cstring>

#include "core/checks/values/sketch.hpp"

namespace checked_nccl {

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

}  // namespace checked_nccl
