// The common causes of a fault under DistributedDataParallel. Each help needs its own evidence.

#include <algorithm>
#include <functional>
#include <map>

#include "core/base/text.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kMostNames = 12;

/// One model's state on each rank that gave it.
using Replicas = std::map<Rank, const ModelState*>;

template <typename Key>
auto groupBy(const Replicas& replicas, Key key) {
  std::map<std::decay_t<std::invoke_result_t<Key, const ModelState&>>, Ranks> groups;
  for (const auto& [rank, state] : replicas) {
    groups[std::invoke(key, *state)].push_back(rank);
  }
  return groups;
}

/// "3 on ranks 1-2, 4 on rank 0"
std::string counts(const std::map<std::uint64_t, Ranks>& groups) {
  std::vector<std::string> parts;
  for (const auto& [count, ranks] : groups) {
    parts.push_back(cat(count, " on ", rankList(ranks)));
  }
  return joinSome(parts, 6);
}

/// Notes a list of parameters for the ranks that have one. Returns whether any has.
bool noteParameters(const std::string& model, const Replicas& replicas,
                    std::vector<std::string> ModelState::* list, const char* what,
                    Finding& finding) {
  bool any = false;
  for (const auto& [names, ranks] : groupBy(replicas, list)) {
    if (!names.empty()) {
      finding.notes.push_back(cat("on ", rankList(ranks), ", these parameters of ", model, " ",
                                  what, ": ", joinSome(names, kMostNames)));
      any = true;
    }
  }
  return any;
}

std::string parameterHelp(const std::string& model, const Replicas& replicas, Finding& finding) {
  if (noteParameters(model, replicas, &ModelState::twice, "were marked ready twice", finding)) {
    return "DDP expects one forward pass for each backward pass. Move the loop over forward passes "
           "into the wrapped module; with activation checkpointing, pass use_reentrant=False.";
  }
  if (noteParameters(model, replicas, &ModelState::unused, "got no gradient", finding)) {
    return "DDP waits for a gradient for every parameter. Use them all in the loss on every rank, "
           "freeze those that are never used, or pass find_unused_parameters=True.";
  }
  return {};
}

/// The help for ranks that have not made the same passes through the model.
std::string passHelp(const std::string& model, const Replicas& replicas, bool inForward,
                     Finding& finding) {
  auto evaluating = groupBy(replicas, &ModelState::evaluating);
  if (inForward && evaluating.size() > 1) {
    return cat("Only ", rankList(evaluating[true]), " ran ", model,
               " without gradients, and DDP's forward pass communicates. To evaluate on some ranks "
               "only, call model.module(...) instead of model(...).");
  }
  const auto steps = groupBy(replicas, &ModelState::steps);
  const auto forwards = groupBy(replicas, &ModelState::forwards);
  if (steps.size() < 2 && (!inForward || forwards.size() < 2)) {
    return {};
  }
  finding.notes.push_back(cat("forward passes of ", model, ": ", counts(forwards)));
  finding.notes.push_back(cat("backward passes that reduce its gradients: ", counts(steps)));
  const Ranks& behind = (steps.size() > 1 ? steps : forwards).begin()->second;
  const auto most = [&](const auto& groups) {
    return groups.size() > 1 && groups.rbegin()->second == behind;
  };
  if (most(groupBy(replicas, &ModelState::inNoSync)) ||
      most(groupBy(replicas, &ModelState::unsynced))) {
    return cat(rankList(behind),
               " stayed in no_sync() for a step that the others reduced. All ranks must leave "
               "no_sync() on the same micro-batch, also in a short last step.");
  }
  if (contains(forwards.rbegin()->second, behind.front()) &&
      most(groupBy(replicas, &ModelState::dropped))) {
    return cat(rankList(behind),
               " dropped a step: a forward pass had no backward(). Let all ranks decide together "
               "(all_reduce a flag), or call backward() and skip only the optimizer's step.");
  }
  if (forwards.size() > 1 && forwards.begin()->second == behind) {
    return "The ranks have different numbers of batches. Make them equal (DistributedSampler, "
           "drop_last=True), or train inside `with Join([model]):`.";
  }
  return {};
}

}  // namespace

void addTraining(const Evidence& evidence, Finding& finding) {
  std::map<std::string, Replicas> models;
  for (const Rank member : evidence.lane.members) {
    if (const Status* status = evidence.snapshot.status(member)) {
      for (const ModelState& model : status->models) {
        if (model.group == evidence.lane.group) {
          models[model.name][member] = &model;
        }
      }
    }
  }
  // A rank that is merely late or dead has made fewer passes too, through no fault of the loop.
  const bool outOfStep = info(finding.kind).outOfStep;
  for (const auto& entry : models) {
    const std::string& model = entry.first;
    const auto madeBy = [&](const char* phase) {
      return std::ranges::any_of(finding.rows, [&](const Row& row) {
        return row.call && row.call->purpose.model == model && row.call->purpose.phase == phase;
      });
    };
    std::string help = parameterHelp(model, entry.second, finding);
    if (help.empty() && outOfStep && (madeBy("forward") || madeBy("backward"))) {
      help = passHelp(model, entry.second, madeBy("forward"), finding);
    }
    if (!help.empty()) {
      finding.helps = {help};
    }
  }
}

}  // namespace checked_nccl
