#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/protocol/summary.hpp"

namespace checked_nccl {

/// Tests a claimed sum against the sketches of its inputs. docs/values.md derives the tolerance.
class SumCheck {
 public:
  /// `inputs` must outlive the check.
  SumCheck(std::vector<const Sketch*> inputs, const Arithmetic& arithmetic);

  /// Whether a correct reduction could have given `output`.
  bool accepts(const Sketch& output) const;

  /// Whether every column of `output` that is not finite has inputs that are large enough for that.
  bool explainsOverflow(const Sketch& output) const;

  /// The size of the error over that of the right result, both as root mean squares.
  double relativeError(const Sketch& output) const;

  /// How many times each input was counted, if exactly one such account fits.
  std::optional<std::vector<int>> multiplicities(const Sketch& output) const;

  /// The number of average inputs that `output` amounts to, if that is a whole number.
  std::optional<int> shares(const Sketch& output) const;

 private:
  using Columns = std::array<double, kColumns>;

  /// What `output` has beyond the right result; 0 in the columns that cannot be checked.
  Columns residual(const Sketch& output) const;
  Columns share(std::size_t input) const;
  bool mayOverflow(std::size_t column) const;

  /// Whether rounding accounts for `error`, in a sum up to `scale` times as large as the right one.
  bool tolerates(const Columns& error, double scale) const;

  std::vector<const Sketch*> inputs_;
  Arithmetic arithmetic_;
  Sketch total_;
  Columns norms_{};  ///< The sum of the inputs' Euclidean norms.
  double limit_ = 0;
};

}  // namespace checked_nccl
