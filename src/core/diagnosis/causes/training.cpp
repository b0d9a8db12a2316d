// The common causes of a fault under DistributedDataParallel. A rank that is held up
// by any other fault has made fewer passes too, so counts alone name no cause.

#include <algorithm>
#include <map>

#include "core/diagnosis/causes/causes.hpp"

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
bool noteParameters(const Replicas& replicas, std::vector<std::string> ModelState::* list,
                    Code code, const char* what, Finding& finding) {
  bool any = false;
  for (const auto& [names, ranks] : groupBy(replicas, list)) {
    if (!names.empty()) {
      finding.note(code, "on ", rankList(ranks), ", these parameters of ",
                   replicas.begin()->second->name, " ", what, ": ", joinSome(names, kMostNames));
      any = true;
    }
  }
  return any;
}

/// The call that a model made in a phase, if the finding shows one.
const Row* rowOf(const Finding& finding, const Replicas& replicas, std::string_view phase) {
  const auto found = std::ranges::find_if(finding.rows, [&](const Row& row) {
    return row.call && row.call->purpose.model == replicas.begin()->second->name &&
           row.call->purpose.phase == phase;
  });
  return found != finding.rows.end() ? &*found : nullptr;
}

bool blameParameters(const Replicas& replicas, Finding& finding) {
  if (rowOf(finding, replicas, "backward") == nullptr &&
      !anyCall(finding, [](auto& call) { return call.op == Op::Unreduced; })) {
    return false;
  }
  if (noteParameters(replicas, &ModelState::twice, "ready_twice"_code, "were marked ready twice",
                     finding)) {
    finding.help(
        "one_forward_for_each_backward"_code,
        "DDP expects one forward pass for each backward pass. Move the loop over forward passes "
        "into the wrapped module; with activation checkpointing, pass use_reentrant=False.");
  } else if (noteParameters(replicas, &ModelState::unused, "no_gradient"_code, "got no gradient",
                            finding)) {
    finding.help(
        "use_every_parameter"_code,
        "DDP waits for a gradient for every parameter. Use them all in the loss on every rank, "
        "freeze those that are never used, or pass find_unused_parameters=True.");
  }
  return !finding.helps.empty();
}

/// Ranks that have made fewer passes through a model than one that is in a call of that model.
class Laggards {
 public:
  static std::optional<Laggards> find(const StuckCall& stuck, const Replicas& replicas,
                                      const Finding& finding) {
    for (const auto& [phase, count] : {std::pair("backward", &ModelState::steps),
                                       {"forward", &ModelState::steps},
                                       {"forward", &ModelState::forwards}}) {
      const Row* row = rowOf(finding, replicas, phase);
      const Ranks behind = groupBy(replicas, count).begin()->second;
      if (row != nullptr && replicas.contains(row->ranks.front()) &&
          !contains(behind, row->ranks.front()) && info(finding.kind).outOfStep) {
        return Laggards(stuck, replicas, behind, *row);
      }
    }
    return std::nullopt;
  }

  /// The help for a cause that the evidence shows.
  bool blame(Finding& finding) const {
    const bool sameForwards = own_.forwards >= ahead_.forwards;
    if ((sameForwards && own_.unsynced > ahead_.unsynced) ||
        (own_.inNoSync && !ahead_.inNoSync && hasLeft())) {
      finding.help("leave_no_sync_together"_code, rankList(ranks_),
                   " stayed in no_sync() for a step that the others reduced. All ranks must leave "
                   "no_sync() on the same micro-batch, also in a short last step.");
    } else if (const bool gaveUp = own_.armed && (hasLeft() || paths_.past);
               sameForwards && own_.dropped + (gaveUp ? 1 : 0) > ahead_.dropped) {
      finding.help("dropped_step"_code, rankList(ranks_),
                   " dropped a step: no backward() reached one of its forward passes. Let all "
                   "ranks decide together "
                   "(all_reduce a flag), or call backward() and skip only the optimizer's step.");
    } else if (!sameForwards && ranOut()) {
      finding.help(
          "uneven_batches"_code,
          "The ranks have different numbers of batches. Make them equal (DistributedSampler, "
          "drop_last=True), or train inside `with Join([model]):`.");
    } else {
      return false;
    }
    noteCounts(finding);
    return true;
  }

  /// The help where the ranks may be out of batches, and may have gone another way.
  bool doubt(Finding& finding) const {
    const bool stillInLoop = paths_.inUsersCode && !paths_.leftLoop && !departed_;
    if (own_.forwards >= ahead_.forwards || stillInLoop ||
        (paths_.branch.asksForRank() && !departed_)) {
      return false;
    }
    const ActiveClause& loop = paths_.leftLoop;
    const std::string otherwise = loop && loop.clause->escape != 0
                                      ? cat("alone took a way out of the loop, as at ",
                                            baseName(loop.frame->file), ":", loop.clause->escape)
                                  : departed_ ? "skipped a step or stopped early alone"
                                              : "took a branch that the others did not";
    finding.help("fewer_passes"_code, "Either ", rankList(ranks_), " ran out of batches first, or ",
                 agree(ranks_, "it ", "they "), otherwise,
                 ". Give every rank as many batches, and let all ranks decide together when to "
                 "skip, stop, save or evaluate.");
    noteCounts(finding);
    return true;
  }

 private:
  Laggards(const StuckCall& stuck, const Replicas& replicas, Ranks ranks, const Row& row)
      : replicas_(replicas),
        ranks_(std::move(ranks)),
        own_(*replicas.at(ranks_.front())),
        ahead_(*replicas.at(row.ranks.front())) {
    const Snapshot& snapshot = stuck.snapshot;
    const CallPtr call = snapshot.call(ranks_.front(), stuck.lane.id, stuck.seq());
    const LaneStatus* lane = snapshot.lane(ranks_.front(), stuck.lane.id);
    departed_ = !call && snapshot.departed(ranks_.front(), stuck.lane.id);
    site_ = call ? call->site : makeSite(lane != nullptr ? lane->closedAt : Stack{});
    // A rank that has neither made a call nor left may yet make the right one.
    paths_ = call || departed_ ? comparePaths(*site_, *row.call->site)
                               : PathDifference{.inUsersCode = true};
    optional_ = static_cast<bool>(comparePaths(*row.call->site, *site_).branch);
  }

  /// Whether they are out of the training loop, and not on an errand of their own.
  bool hasLeft() const {
    return departed_ || (paths_.leftLoop && !paths_.branch && !paths_.hidden);
  }

  /// Whether nothing but the end of their batches can have kept them from another pass.
  bool ranOut() const {
    return paths_.leftLoop && paths_.leftLoop.clause->escape == 0 && !paths_.branch &&
           !paths_.hidden && !optional_;
  }

  void noteCounts(Finding& finding) const {
    finding.note("pass_counts"_code, "forward passes of ", own_.name, ": ",
                 counts(groupBy(replicas_, &ModelState::forwards)));
    finding.note("pass_counts"_code, "backward passes that reduce its gradients: ",
                 counts(groupBy(replicas_, &ModelState::steps)));
  }

  const Replicas& replicas_;
  const Ranks ranks_;
  const ModelState& own_;
  const ModelState& ahead_;
  bool departed_ = false;
  bool optional_ = false;  ///< The others' pass is in a branch.
  SitePtr site_;
  PathDifference paths_;
};

/// Whether the ranks of a row may only be the first to reach an evaluation that all would run.
bool mayBeFirst(const Replicas& replicas, const Finding& finding, const Row& row) {
  const std::uint64_t most = groupBy(replicas, &ModelState::forwards).rbegin()->first;
  const bool behind = replicas.at(row.ranks.front())->forwards < most;
  return std::ranges::any_of(finding.rows, [&](const Row& other) {
    const SitePtr there = other.call ? other.call->site : makeSite(other.stack);
    const PathDifference paths = comparePaths(*row.call->site, *there);
    return &other != &row && !paths.branch.asksForRank() &&
           (paths.leftLoop || (behind && !paths.inUsersCode));
  });
}

bool blameEvaluation(const Replicas& replicas, Finding& finding) {
  const Row* row = rowOf(finding, replicas, "forward");
  auto evaluating = groupBy(replicas, &ModelState::evaluating);
  if (row == nullptr || !info(finding.kind).outOfStep || evaluating.size() < 2 ||
      !contains(evaluating[true], row->ranks.front()) || mayBeFirst(replicas, finding, *row)) {
    return false;
  }
  finding.help("evaluate_the_module"_code, "Only ", rankList(evaluating[true]), " ran ",
               replicas.begin()->second->name,
               " without gradients, and DDP's forward pass communicates. To evaluate on some ranks "
               "only, call model.module(...) instead of model(...).");
  return true;
}

bool anyModel(const StuckCall& stuck, FunctionRef<bool(const Replicas&)> blame) {
  std::map<std::string, Replicas> models;
  for (const Rank member : stuck.lane.members) {
    if (const Status* status = stuck.snapshot.status(member)) {
      for (const ModelState& model : status->models) {
        if (model.group == stuck.lane.group) {
          models[model.name][member] = &model;
        }
      }
    }
  }
  return std::ranges::any_of(models, [&](const auto& entry) { return blame(entry.second); });
}

}  // namespace

bool blameTraining(const StuckCall& stuck, Finding& finding) {
  return anyModel(stuck, [&](const Replicas& replicas) {
    const std::optional<Laggards> laggards = Laggards::find(stuck, replicas, finding);
    return blameParameters(replicas, finding) || (laggards && laggards->blame(finding)) ||
           blameEvaluation(replicas, finding);
  });
}

bool blameFewerPasses(const StuckCall& stuck, Finding& finding) {
  return anyModel(stuck, [&](const Replicas& replicas) {
    const std::optional<Laggards> laggards = Laggards::find(stuck, replicas, finding);
    return laggards && laggards->doubt(finding);
  });
}

}  // namespace checked_nccl
