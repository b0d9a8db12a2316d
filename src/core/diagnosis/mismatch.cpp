// Faults in the calls themselves.

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "core/base/text.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

// The fault is already proven. These only bound the wait for ranks that would complete the picture.
constexpr Time kTimeoutWithMajority = 1s;
constexpr Time kTimeoutForMajority = 3s;

Ranks ranksOf(const std::vector<Row>& rows) {
  Ranks ranks;
  for (const Row& row : rows) {
    append(ranks, row.ranks);
  }
  return sorted(std::move(ranks));
}

bool anyUnchecked(const std::vector<Row>& rows) {
  return std::ranges::any_of(rows, [](auto& row) { return row.call->options.unchecked; });
}

/// Sorts rows into classes that agree. Agreement is not transitive, as a flat tensor fits any shape
/// and a short stack fits any longer one, so the most specific calls go first and the others join
/// the largest class that they fit.
template <typename Agree>
Classes classify(std::vector<Row> rows, Agree agree) {
  std::ranges::stable_sort(rows, std::greater{}, [](const Row& row) {
    const auto shaped = [](const TensorSpec& tensor) { return tensor.shape.size() != 1; };
    return std::tuple(lengthOf(row.call->tensors) == row.call->tensors.size(),
                      std::ranges::any_of(row.call->tensors, shaped), !row.call->options.anyLabel,
                      row.call->site->stack.size());
  });
  Classes classes;
  for (const Row& row : rows) {
    Ranks* best = nullptr;
    for (std::size_t i = 0; i < classes.calls.size(); ++i) {
      if (agree(*classes.calls[i], *row.call) &&
          (best == nullptr || classes.ranks[i].size() > best->size())) {
        best = &classes.ranks[i];
      }
    }
    if (best == nullptr) {
      classes.calls.push_back(row.call);
      best = &classes.ranks.emplace_back();
    }
    best->insert(best->end(), row.ranks.begin(), row.ranks.end());
  }
  return classes;
}

/// Completes a diagnosis with the members that have not made the call.
Diagnosis withAbsent(const StuckCall& stuck, Finding finding, bool needsMajority) {
  const Ranks present = ranksOf(finding.rows);
  const Ranks absent = without(stuck.lane.members, present);
  std::ranges::stable_sort(finding.rows, std::greater{}, [](auto& r) { return r.ranks.size(); });
  append(finding.rows, stuck.absences(absent));
  Diagnosis diagnosis{.finding = std::move(finding)};
  if (!std::ranges::all_of(absent,
                           [&](Rank r) { return stuck.snapshot.departed(r, stuck.lane.id); })) {
    const Ranks& suspects = diagnosis.finding.suspects;
    const bool decided =
        !needsMajority ||
        (!suspects.empty() && 2 * (present.size() - suspects.size()) > stuck.lane.members.size());
    diagnosis.maxWait = decided ? kTimeoutWithMajority : kTimeoutForMajority;
    diagnosis.finding.note("call_unknown"_code, "it is not known what ", rankList(absent),
                           " would have called");
  }
  return diagnosis;
}

std::optional<Finding> differingCalls(const StuckCall& stuck, const std::vector<Row>& rows) {
  const bool opOnly = anyUnchecked(rows);
  const Classes classes = classify(rows, [&](const Call& a, const Call& b) {
    return opOnly ? info(a.op).family == info(b.op).family : difference(a, b) == Field::None;
  });
  if (classes.calls.size() < 2) {
    return std::nullopt;
  }
  Finding finding = stuck.finding(Kind::Mismatch);
  finding.rows = rows;
  finding.suspects = minority(classes.ranks);
  for (const CallPtr& call : classes.calls) {
    finding.marked = std::min(finding.marked, difference(*classes.calls.front(), *call));
  }
  finding.summary =
      cat(finding.suspects.empty() ? "the ranks" : rankList(finding.suspects),
          agree(finding.suspects, " differs in ", " differ in "), name(finding.marked));
  explainDifference(stuck, classes, finding);
  return finding;
}

std::optional<Finding> differingParts(const StuckCall& stuck, const std::vector<Row>& rows) {
  constexpr std::size_t kMostShown = 4;
  if (anyUnchecked(rows)) {
    return std::nullopt;
  }
  const Ranks& members = stuck.lane.members;
  std::vector<CallPtr> calls;
  for (const Rank member : members) {
    calls.push_back(stuck.snapshot.call(member, stuck.lane.id, stuck.seq()));
  }
  Finding finding = stuck.finding(Kind::Mismatch);
  std::map<Rank, std::size_t> involved;
  std::size_t mismatches = 0;
  for (std::size_t from = 0; from < calls.size(); ++from) {
    for (std::size_t to = 0;
         calls[from] && to < std::min(calls[from]->form.sends.size(), calls.size()); ++to) {
      if (!calls[to] || from >= calls[to]->form.recvs.size() ||
          partsFit(calls[from]->form.sends[to], calls[to]->form.recvs[from])) {
        continue;
      }
      ++involved[members[from]];
      involved[members[to]] += from == to ? 0 : 1;
      if (++mismatches <= kMostShown) {
        finding.note("part_differs"_code, "rank ", members[from], " sends ",
                     spell(calls[from]->form.sends[to]), " to rank ", members[to],
                     ", which expects ", spell(calls[to]->form.recvs[from]));
      }
    }
  }
  if (mismatches == 0) {
    return std::nullopt;
  }
  if (mismatches > kMostShown) {
    finding.note("part_differs"_code, mismatches - kMostShown, " more pairs disagree");
  }
  Ranks ranks;
  for (const auto& [rank, count] : involved) {
    ranks.push_back(rank);
  }
  finding.suspects = where(ranks, [&](Rank rank) { return involved[rank] == mismatches; });
  finding.summary = "what is sent and what is expected differ on " + rankList(ranks);
  if (finding.suspects.size() != 1) {
    finding.suspects.clear();
  }
  finding.rows = rows;
  finding.help("exchange_sizes"_code,
               "Exchange the split sizes first, with an all_to_all_single of the counts.");
  return finding;
}

/// Every rank that a split lists for a child must list the same ranks itself.
std::optional<Finding> differingChildren(const StuckCall& stuck, const std::vector<Row>& rows) {
  if (anyUnchecked(rows)) {
    return std::nullopt;
  }
  for (const Row& row : rows) {
    const Ranks& child = row.call->creation.child;
    const auto own = std::ranges::find_first_of(row.ranks, child);
    for (const Row& other : rows) {
      const auto listed = std::ranges::find_first_of(other.ranks, child);
      if (own != row.ranks.end() && listed != other.ranks.end() &&
          other.call->creation.child != child) {
        Finding finding = stuck.finding(Kind::Mismatch);
        finding.rows = rows;
        finding.marked = Field::Members;
        finding.summary = "the ranks differ in members";
        finding.note("other_members"_code, "rank ", *own, " lists rank ", *listed,
                     " in its new group, but rank ", *listed, " has another list");
        finding.help("same_members"_code, row.call->op == Op::SplitGroup
                                              ? "Pass the same split_ranks on every rank."
                                              : info(Field::Members).help);
        return finding;
      }
    }
  }
  return std::nullopt;
}

/// Whether no member can get past this `new_group`. Otherwise one may be in Gloo's constructor by
/// now, where it would wait for ever for another that had been stopped.
bool cannotForm(const Snapshot& snapshot, const Call& creation) {
  const Ranks& members = creation.creation.members;
  return !creation.argumentError.why.empty() || std::ranges::any_of(members, [&](Rank member) {
    const Status* status = snapshot.status(member);
    return status != nullptr && status->creation && status->creation->creation.members != members;
  });
}

std::optional<Finding> invalidCalls(Finding finding, const std::vector<Row>& rows) {
  CallPtr first;
  for (const Row& row : rows) {
    if (voteFor(*row.call, 0).has(Vote::Invalid)) {
      append(finding.suspects, row.ranks);
      first = first ? first : row.call;
    }
  }
  if (!first) {
    return std::nullopt;
  }
  finding.suspects = sorted(finding.suspects);
  finding.rows = rows;
  if (first->op == Op::Unreduced) {
    finding.kind = Kind::Skipped;
    finding.summary = rankList(finding.suspects) + " did not finish DDP's all_reduce of gradients";
    finding.note("unreduced"_code, first->argumentError.why);
    return finding;
  }
  if (!first->argumentError.remedy.empty()) {
    finding.summary = first->argumentError.why;
    finding.help("gpu_for_each_rank"_code, first->argumentError.remedy);
    return finding;
  }
  finding.summary =
      cat(rankList(finding.suspects), " passed ", info(first->op).name,
          first->argumentError.malformed ? " arguments that do not fit together"
                                         : " a tensor that the backend would misread");
  finding.note("flaw"_code, first->argumentError.why);
  finding.help(
      first->argumentError.malformed ? "correct_the_arguments"_code : "make_contiguous"_code,
      first->argumentError.malformed
          ? "Correct the arguments. This NCCL backend does not check them, and would move the "
            "wrong bytes."
          : "Pass tensor.contiguous(), and copy the result back if it is needed in the view.");
  return finding;
}

}  // namespace

std::optional<Diagnosis> diagnoseMismatch(const StuckCall& stuck) {
  const auto rows = stuck.rows(stuck.seq());
  if (auto finding = invalidCalls(stuck.finding(Kind::InvalidCall), rows)) {
    return withAbsent(stuck, std::move(*finding), false);
  }
  auto finding = differingCalls(stuck, rows);
  if (!finding) {
    finding = differingParts(stuck, rows);
  }
  if (!finding) {
    finding = differingChildren(stuck, rows);
  }
  if (finding) {
    return withAbsent(stuck, std::move(*finding), true);
  }
  if (auto diagnosis = stuck.lane.policy.sites == SitePolicy::Error ? diagnoseSites(stuck, false)
                                                                    : std::nullopt) {
    return diagnosis;
  }
  if (!stuck.pending.rejectedByAll) {
    return std::nullopt;
  }
  // The call will never run, so it must end even if the ranks that could say why are silent.
  Finding unexplained = stuck.finding(Kind::Mismatch);
  unexplained.rows = rows;
  unexplained.summary = "the calls differ, but it is not known how";
  unexplained.help("same_order"_code, kSameOrder);
  return withAbsent(stuck, std::move(unexplained), true);
}

std::optional<Diagnosis> diagnoseSites(const StuckCall& stuck, bool warning) {
  Finding finding = stuck.finding(Kind::Callsite);
  finding.rows = stuck.rows(stuck.seq());
  const bool anySite = std::ranges::any_of(
      finding.rows, [](const Row& row) { return voteFor(*row.call, 0).has(Vote::AnySite); });
  const auto misnamed = [](const Call& a, const Call& b) {
    return carriesValue(a) && differingName(a.purpose.value, b.purpose.value);
  };
  const Classes classes = classify(finding.rows, [&](const Call& a, const Call& b) {
    return !misnamed(a, b) && (anySite || sameSite(*a.site, *b.site));
  });
  if (anyUnchecked(finding.rows) || classes.calls.size() < 2) {
    return std::nullopt;
  }
  finding.severity = warning ? Severity::Warning : Severity::Error;
  finding.suspects = minority(classes.ranks);
  finding.summary = apartSummary(classes, finding.suspects);
  if (std::ranges::any_of(classes.calls,
                          [&](auto& call) { return misnamed(*call, *classes.calls.front()); })) {
    finding.help(
        "same_names"_code,
        "Values are paired by their order, not by their names. Log or compute the same ones in the "
        "same order on every rank; for a value of one rank's own, turn its syncing off.");
  } else {
    if (warning) {
      finding.note("both_lines_known"_code,
                   "all ranks have met at each of these lines before, so these are probably "
                   "different calls");
    }
    finding.help(
        "same_line"_code,
        "If these calls are meant to meet, put them in checked_nccl.unchecked(). If not, make "
        "the same calls in the same order on every rank.");
  }
  return withAbsent(stuck, std::move(finding), true);
}

std::optional<Diagnosis> diagnoseCreation(const StuckCall& stuck) {
  const auto made = stuck.rows(0);
  if (std::ranges::any_of(made,
                          [](const Row& row) { return !row.call->argumentError.remedy.empty(); })) {
    return withAbsent(stuck, *invalidCalls(stuck.finding(Kind::InvalidCall), made), false);
  }
  const Call& own = *stuck.pending.call;
  std::vector<Row> rows;
  // Ranks outside the group may have any idea of it, unless they have made it for themselves.
  bool proven = !own.argumentError.why.empty();
  bool complete = true;
  Diagnosis diagnosis;
  for (const auto& [rank, entry] : stuck.snapshot.ranks) {
    if (!entry.status || !entry.status->creation) {
      complete = complete && stuck.snapshot.departed(rank, stuck.lane.id);
      continue;
    }
    addRow(rows, {.ranks = {rank}, .call = entry.status->creation});
    proven = proven || (contains(own.creation.members, rank) &&
                        entry.status->creation->creation.members != own.creation.members);
    for (const Wait& wait : entry.status->waits) {
      const LaneStatus* lane = entry.status->lane(wait.callId.lane);
      if (wait.call->op == Op::NewGroup && lane != nullptr && lane->name == stuck.lane.name &&
          cannotForm(stuck.snapshot, *wait.call)) {
        diagnosis.groups.push_back(lane->group);
        diagnosis.audience.push_back(rank);
      }
    }
  }
  if (!proven) {
    return std::nullopt;
  }
  if (auto finding = differingCalls(stuck, rows)) {
    diagnosis.finding = std::move(*finding);
  } else {
    diagnosis.finding = stuck.finding(Kind::Mismatch);
    diagnosis.finding.rows = std::move(rows);
    diagnosis.finding.summary = "the ranks differ in members";
    diagnosis.finding.note("other_members"_code, own.argumentError.why);
    diagnosis.finding.help("same_members"_code, info(Field::Members).help);
  }
  diagnosis.maxWait = complete ? Time{} : kTimeoutWithMajority;
  return diagnosis;
}

std::optional<Diagnosis> diagnoseRefusal(const StuckCall& stuck) {
  Finding finding = stuck.finding(Kind::InvalidCall);
  std::string reason;
  for (const Rank member : sorted(stuck.lane.members)) {
    if (stuck.snapshot.presence(member) == Presence::Died) {
      return std::nullopt;  // NCCL throws at the launch if a peer dies while it connects.
    }
    const LaneStatus* lane = stuck.snapshot.lane(member, stuck.lane.id);
    if (lane == nullptr) {
      continue;
    }
    if (const auto refusal = std::ranges::find(lane->refusals, stuck.seq(), &Refusal::seq);
        refusal != lane->refusals.end()) {
      finding.suspects.push_back(member);
      reason = refusal->reason;
    }
  }
  // Where every rank's backend refuses a call, as for an op that it lacks, all stay in step.
  if (finding.suspects.empty() || finding.suspects.size() == stuck.lane.members.size() ||
      contains(finding.suspects, stuck.snapshot.self)) {
    return std::nullopt;
  }
  finding.rows = stuck.rows(stuck.seq());
  const bool allCalled =
      stuck.pending.matched || ranksOf(finding.rows).size() == stuck.lane.members.size();
  finding.summary =
      cat("the backend refused the call on ", rankList(finding.suspects), allCalled ? " only" : "");
  finding.note("backend_said"_code, "it said: ", reason);
  Diagnosis diagnosis = allCalled ? Diagnosis{.finding = std::move(finding)}
                                  : withAbsent(stuck, std::move(finding), false);
  // This rank's backend has failed the call too, and a program that has that error will not stay.
  diagnosis.maxWait = stuck.pending.broken ? Time{} : kTimeoutWithMajority;
  return diagnosis;
}

std::optional<Finding> describeInvalidP2p(Rank rank, const CallPtr& call) {
  std::optional<Finding> finding =
      invalidCalls({.kind = Kind::InvalidCall}, {{.ranks = {rank}, .call = call}});
  if (finding) {
    finding->outcome = mayHaveStarted(call->onGpu);
  }
  return finding;
}

Finding describeP2pMismatch(const LaneSpec& lane, Rank receiver, const P2pMismatch& mismatch) {
  Finding finding{.kind = Kind::Mismatch, .group = lane.name};
  finding.marked = p2pDifference(*mismatch.send, *mismatch.recv);
  finding.summary = cat("the send on rank ", mismatch.sender, " and the recv on rank ", receiver,
                        " differ in ", name(finding.marked));
  finding.rows = {{.ranks = {mismatch.sender}, .call = mismatch.send},
                  {.ranks = {receiver}, .call = mismatch.recv}};
  finding.help(
      "fit_the_buffer"_code,
      "The buffer must have the size, dtype and layout of the message. If the size varies, send "
      "it first.");
  finding.outcome = mismatch.recv->onGpu ? mayHaveStarted(true) : "The buffer was not written.";
  return finding;
}

}  // namespace checked_nccl
