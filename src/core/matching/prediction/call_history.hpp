#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/base/check.hpp"

namespace checked_nccl {

/// Guesses that the next call repeats an earlier one: the one that followed the last time that the
/// history looked most like this.
///
/// A call has two digests. The `common` ones alone decide which earlier call is meant, so ranks
/// that add the same ones mean the same call. `own` says whether this rank repeats its part in it.
class CallHistory {
 public:
  /// It finds routines of up to `longest` calls, and keeps at most twice as many.
  explicit CallHistory(std::size_t longest) : longest_(longest) {}

  /// An `own` of 0 is never expected.
  bool expects(std::uint64_t own) const {
    return own != 0 && lag_ != 0 && own_[own_.size() - lag_] == own;
  }

  /// Adds the call that was expected, in which this rank's part was `own`.
  [[gnu::hot]] void repeat(std::uint64_t own) {
    INVARIANT(lag_ != 0);
    append(common_[common_.size() - lag_], own);
    missed_ = false;
  }

  void add(std::uint64_t common, std::uint64_t own) {
    if (lag_ != 0 && common_[common_.size() - lag_] == common) {
      return repeat(own);
    }
    // A call that is new may stand in for one of the routine, which then goes on as before.
    const bool known = std::ranges::find(common_, common) != common_.end();
    append(common, own);
    if (known) {
      realign();
    }
    missed_ = true;
  }

 private:
  [[gnu::hot]] void append(std::uint64_t common, std::uint64_t own) {
    if (common_.size() == 2 * longest_) {
      for (auto* digests : {&common_, &own_}) {
        digests->erase(digests->begin(), digests->begin() + static_cast<std::ptrdiff_t>(longest_));
      }
      lag_ = lag_ <= longest_ ? lag_ : 0;
    }
    common_.push_back(common);
    own_.push_back(own);
  }

  /// Takes the lag at which most of the latest calls repeat, by the Z algorithm on the reversed
  /// history.
  ///
  /// A lag whose whole length has repeated goes first. Or after an evaluation, each step would look
  /// most like the last one before it. Of equals it takes the nearest, unless that has just failed:
  /// or each call of a run of equal ones would look like the last of the run before.
  void realign() {
    const std::size_t size = common_.size();
    const auto back = [&](std::size_t steps) { return common_[size - 1 - steps]; };
    std::vector<std::size_t> repeated(size);
    std::pair<bool, std::size_t> best{false, 1};
    lag_ = 0;
    for (std::size_t lag = 1, from = 0, to = 0; lag < size; ++lag) {
      std::size_t length = lag < to ? std::min(to - lag, repeated[lag - from]) : 0;
      while (lag + length < size && back(length) == back(lag + length)) {
        ++length;
      }
      repeated[lag] = length;
      if (lag + length > to) {
        from = lag;
        to = lag + length;
      }
      const std::pair merit(length >= lag, length);
      if (merit > best || (merit == best && (missed_ || lag_ == 0))) {
        best = merit;
        lag_ = lag;
      }
    }
  }

  std::size_t longest_;
  std::vector<std::uint64_t> common_;
  std::vector<std::uint64_t> own_;
  std::size_t lag_ = 0;  ///< How many calls back the expected one is; 0 if there is none.
  bool missed_ = false;  ///< The latest call was not the expected one.
};

}  // namespace checked_nccl
