#pragma once

#include <algorithm>
#include <boost/compat/function_ref.hpp>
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

}  // namespace checked_nccl
