#pragma once

#include <string>
#include <vector>

#include "core/call/call.hpp"

namespace checked_nccl {

/// How long a rank was in a lane's collectives until the others had made them too. The member that
/// has waited least is the one that was waited for.
struct Waiting {
  struct AtSite {
    std::string place;
    Op op = Op::Barrier;
    Time time{};
    std::uint64_t calls = 0;
  };

  Time span{};  ///< The time in which that was.
  Time total{};
  std::vector<AtSite> sites;  ///< The few with the most, longest first.
};

}  // namespace checked_nccl
