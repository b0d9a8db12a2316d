#pragma once

#include <deque>
#include <map>

#include "core/matching/lane.hpp"

namespace checked_nccl {

/// What this rank's DistributedDataParallel models have done, for its status.
class Models {
 public:
  /// `lane` carries the model's calls, unless it is null.
  void set(ModelState model, const Lane* lane) {
    Model& slot = models_[model.name];
    const bool newPass =
        model.forwards != slot.now.forwards || model.evaluating != slot.now.evaluating;
    if (lane != nullptr && newPass) {
      const Collectives& calls = lane->collectives();
      while (!slot.passes.empty() && slot.passes.front().end.number <= calls.agreed()) {
        slot.passes.pop_front();
      }
      const CallId end{lane->spec().id, calls.next()};
      if (calls.agreed() < calls.next() && !slot.now.name.empty() &&
          (slot.passes.empty() || slot.passes.back().end != end)) {
        slot.passes.push_back({end, std::move(slot.now)});
      }
    }
    slot.now = std::move(model);
  }

  /// A rank that has left its training function still owes its peers the counts of its model.
  void drop(const std::string& name) {
    constexpr std::size_t kMostDroppedKept = 4;
    if (const auto found = models_.find(name); found != models_.end()) {
      found->second.now.unused.clear();
      found->second.now.twice.clear();
      dropped_.push_back(name);
    }
    if (dropped_.size() > kMostDroppedKept) {
      models_.erase(dropped_.front());
      dropped_.pop_front();
    }
  }

  /// If this rank has run on from one of the calls, its models are given as they were in that
  /// call's pass. Their later counts would make any rank that holds back look short of batches.
  std::vector<ModelState> at(const std::vector<CallId>& calls) const {
    const auto covers = [&](const Pass& pass) {
      return std::ranges::any_of(calls, [&](const CallId& call) {
        return call.lane == pass.end.lane && !call.p2p && call.number < pass.end.number;
      });
    };
    std::vector<ModelState> states;
    for (const auto& [name, model] : models_) {
      const auto pass = std::ranges::find_if(model.passes, covers);
      states.push_back(pass != model.passes.end() ? pass->state : model.now);
    }
    return states;
  }

 private:
  struct Pass {
    CallId end;  ///< The first call after it.
    ModelState state;
  };
  struct Model {
    ModelState now;
    std::deque<Pass> passes;  ///< Those that have ended with calls that were not agreed yet.
  };

  std::map<std::string, Model> models_;
  std::deque<std::string> dropped_;
};

}  // namespace checked_nccl
