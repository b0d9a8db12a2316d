#pragma once

// Which steps are sampled. Each rank decides that alone, so the rules must bring ranks to the same
// moments even after one of them has left out a step.

#include <map>
#include <optional>

#include "core/protocol/sample.hpp"

namespace checked_nccl {

inline constexpr std::uint64_t kSamplePeriod = 100;

/// 1, 2, 4, ... 64, and then the multiples of 100.
bool isSampled(std::uint64_t count);

/// Follows the steps of one model. Its progress is counted by `notePass` or by `noteCalls`.
class Schedule {
 public:
  /// A backward pass has reduced the model's gradients. Returns its moment if it is to be sampled
  /// too, as a stand-in that counts unless a step is sampled before the next pass.
  std::optional<Moment> notePass();

  /// A step is about to be made, after this many collectives in the replicas' group.
  void noteCalls(std::uint64_t calls);

  /// Returns the moment of a step that is to be sampled. `optimizer` tells several of them apart.
  std::optional<Moment> noteStep(std::uint64_t optimizer);

 private:
  Moment now_;
  std::optional<std::uint64_t> dueSince_;
  bool late_ = false;  ///< The last step that was sampled did not follow its pass at once.
  std::uint64_t loneSteps_ = 0;
  std::map<std::uint64_t, std::uint64_t> progressAtStep_;  ///< By optimizer.
  // For `noteCalls`.
  std::uint64_t advances_ = 0;
  std::uint64_t estimate_ = 0;  ///< How many steps the calls so far amount to.
  std::uint64_t gap_ = 0;       ///< The calls between the last two steps.
};

}  // namespace checked_nccl
