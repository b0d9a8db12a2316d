#pragma once

#include <algorithm>
#include <array>
#include <boost/compat/function_ref.hpp>
#include <boost/describe.hpp>
#include <boost/mp11/list.hpp>
#include <chrono>
#include <cstdint>
#include <vector>

namespace checked_nccl {

/// A global rank. Ranks within a group are called "indices" and never leave the c10d layer.
using Rank = std::int32_t;
using Ranks = std::vector<Rank>;

/// The number of a collective in its lane. The program's first call is 1; 0 is `new_group`.
using Seq = std::uint64_t;

/// Names a group or a lane. Every member derives the same value without communicating.
using Id = std::uint64_t;

/// The core reads no clock: it is told the time, as a duration since an arbitrary start.
using Time = std::chrono::nanoseconds;

inline constexpr Rank kAnyRank = -1;

/// Stands for a deadline that never comes, yet is safe to add to a time.
inline constexpr Time kForever = std::chrono::hours(24 * 365 * 30);

inline Time clampedTime(std::chrono::milliseconds duration) {
  return std::min(duration, std::chrono::duration_cast<std::chrono::milliseconds>(kForever));
}

/// A borrowed callable, for parameters. Unlike std::function it never allocates.
template <typename Signature>
using FunctionRef = boost::compat::function_ref<Signature>;

// Tables with one row for each value of an enum, which Boost.Describe counts for the compiler.

template <typename Enum>
inline constexpr std::size_t kValueCount =
    boost::mp11::mp_size<boost::describe::describe_enumerators<Enum>>::value;

/// Whether each value of the enum has a row with a name, and the rows are in the enum's order.
template <typename Row, std::size_t Count, typename Enum>
consteval bool coversEnum(const std::array<Row, Count>& rows, Enum Row::* key) {
  for (std::size_t i = 0; i < Count; ++i) {
    if (rows[i].*key != static_cast<Enum>(i) || rows[i].name.empty()) {
      return false;
    }
  }
  return Count == kValueCount<Enum>;
}

}  // namespace checked_nccl
