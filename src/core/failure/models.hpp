#pragma once

#include <deque>
#include <map>

#include "core/protocol/status.hpp"

namespace checked_nccl {

/// What this rank's DistributedDataParallel models have done, for its status.
class Models {
 public:
  void set(ModelState model) {
    ModelState& slot = models_[model.name];
    slot = std::move(model);
  }

  /// A rank that has left its training function still owes its peers the counts of its model.
  void drop(const std::string& name) {
    constexpr std::size_t kMostDroppedKept = 4;
    if (const auto found = models_.find(name); found != models_.end()) {
      found->second.unused.clear();
      found->second.twice.clear();
      dropped_.push_back(name);
    }
    if (dropped_.size() > kMostDroppedKept) {
      models_.erase(dropped_.front());
      dropped_.pop_front();
    }
  }

  const std::map<std::string, ModelState>& all() const { return models_; }

 private:
  std::map<std::string, ModelState> models_;
  std::deque<std::string> dropped_;
};

}  // namespace checked_nccl
