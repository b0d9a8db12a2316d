#include <algorithm>

#include "core/base/text.hpp"
#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {
namespace {

bool mentions(const Clause& clause, std::initializer_list<std::string_view> words) {
  std::string text = clause.text;
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::any_of(words, [&](auto word) { return text.find(word) != text.npos; });
}

/// Whether a condition only asks how the job is set up, which is the same on every rank.
bool isSetUp(const Clause& clause) {
  return mentions(clause, {"__name__", "rank != -1", "rank >= 0", "is_initialized", "is_available",
                           "world_size", "distributed"});
}

/// The clauses of a stack's frames from `fork` inwards that do not also hold the `other` frame.
std::vector<ActiveClause> activeClauses(const Stack& stack, std::optional<std::size_t> fork,
                                        const Frame* other) {
  std::vector<ActiveClause> turns;
  for (std::size_t i = 0; fork && i <= *fork; ++i) {
    for (const Clause& clause : stack[i].clauses) {
      if (i != *fork || other == nullptr || !clause.holds(other->line)) {
        turns.push_back({&stack[i], &clause});
      }
    }
  }
  return turns;
}

std::optional<std::size_t> exclusiveFrom(const Site& own, const Site& other) {
  return other.stack.empty() && !own.stack.empty() ? own.stack.size() - 1 : forkFrom(own, other);
}

}  // namespace

bool ActiveClause::asksForRank() const {
  // `local_rank != -1` asks whether there is a job at all.
  return clause != nullptr && !mentions(*clause, {"rank != -1", "rank >= 0"}) &&
         mentions(*clause, {"rank", "chief", "leader", "is_main", "main_process", "master",
                            "global_zero", "process_zero", "process_index"});
}

std::string ActiveClause::relation() const {
  return cat(clause->type == Clause::Type::Guard ? " comes after the early exit `" : " is under `",
             clause->text, "` at ", baseName(frame->file), ":", clause->first);
}

PathDifference comparePaths(const Site& own, const Site& other) {
  const std::optional<std::size_t> ownFork = exclusiveFrom(own, other);
  const std::optional<std::size_t> otherFork = exclusiveFrom(other, own);
  const Frame* here = ownFork ? &own.stack[*ownFork] : nullptr;
  const Frame* there = otherFork ? &other.stack[*otherFork] : nullptr;
  const bool shared = here != nullptr && there != nullptr && sameFunction(*here, *there);
  PathDifference paths{.past = shared && !here->library && here->line > there->line,
                       .inUsersCode = shared && !there->clauses.empty()};
  for (const ActiveClause& active : activeClauses(own.stack, ownFork, shared ? there : nullptr)) {
    paths.hidden = paths.hidden || active.clause->type == Clause::Type::Loop;
    const bool telling = active.asksForRank() || !isSetUp(*active.clause);
    // Of two, the outer is nearer to where the ranks parted.
    if (active.clause->type != Clause::Type::Loop && telling && !paths.branch.asksForRank()) {
      paths.branch = active;
    }
  }
  for (const ActiveClause& active :
       activeClauses(other.stack, otherFork, shared ? here : nullptr)) {
    if (active.clause->type == Clause::Type::Loop && !paths.leftLoop) {
      paths.leftLoop = active;
    }
  }
  for (std::size_t i = 1; ownFork && i <= *ownFork; ++i) {
    paths.hidden = paths.hidden || (own.stack[i].library && !own.stack[i - 1].library);
  }
  return paths;
}

}  // namespace checked_nccl
