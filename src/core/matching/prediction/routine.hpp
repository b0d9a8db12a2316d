#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace checked_nccl {

/// Guesses that the next call repeats an earlier one: the one that followed the last time that the
/// history looked most like this.
///
/// A call has two digests. The `common` ones alone decide which earlier call is meant, so ranks
/// that add the same ones mean the same call. `own` says whether this rank repeats its part in it.
class Routine {
 public:
  /// It finds routines of up to `longest` calls, and keeps at most twice as many.
  explicit Routine(std::size_t longest) : longest_(longest) {}

  /// An `own` of 0 is never expected.
  bool expects(std::uint64_t own) const {
    return own != 0 && lag_ != 0 && own_[own_.size() - lag_] == own;
  }

  /// Adds the call that was expected, in which this rank's part was `own`.
  void repeat(std::uint64_t own);
  void add(std::uint64_t common, std::uint64_t own);

 private:
  void append(std::uint64_t common, std::uint64_t own);
  void realign();

  std::size_t longest_;
  std::vector<std::uint64_t> common_;
  std::vector<std::uint64_t> own_;
  std::size_t lag_ = 0;  ///< How many calls back the expected one is; 0 if there is none.
  bool missed_ = false;  ///< The latest call was not the expected one.
};

}  // namespace checked_nccl
