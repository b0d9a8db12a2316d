#include "core/failure/abort_barrier.hpp"

#include <algorithm>

#include "core/protocol/spread.hpp"

namespace checked_nccl {

void AbortBarrier::answer(const Ranks& members, Time patience) {
  if (members_.empty()) {
    members_ = members;
    patience_ = patience;
    heard_.insert(self_);
  }
}

void AbortBarrier::receive(const ReadyToAbort& ready) {
  heard_.insert(ready.ranks.begin(), ready.ranks.end());
  if (ready.all) {
    complete_ = true;
    spread(environment_, ready, ready.onward);
  }
}

void AbortBarrier::advance(FunctionRef<bool(Rank)> gone) {
  constexpr std::ptrdiff_t kFanIn = 8;
  if (complete_ || members_.empty()) {
    return;
  }
  Ranks living = members_;
  std::erase_if(living, gone);
  const auto own = std::ranges::find(living, self_);
  if (std::ranges::all_of(living, [&](Rank rank) { return heard_.contains(rank); })) {
    std::erase(living, self_);
    receive({.lane = lane_, .all = true, .onward = std::move(living)});
  } else if (own != living.begin()) {
    const std::pair news(*(living.begin() + (own - living.begin() - 1) / kFanIn), heard_.size());
    if (std::exchange(passed_, news) != news) {
      environment_.send(news.first, ReadyToAbort{lane_, {heard_.begin(), heard_.end()}});
    }
  }
}

}  // namespace checked_nccl
