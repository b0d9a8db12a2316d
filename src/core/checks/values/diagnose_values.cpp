#include <algorithm>
#include <cmath>
#include <deque>
#include <iomanip>
#include <utility>

#include "core/base/ranks.hpp"
#include "core/base/text.hpp"
#include "core/checks/values/sum_check.hpp"
#include "core/checks/values/value_checker.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kMostNotes = 4;
constexpr const char* kWaitFirst = "Call wait() before the tensor is used again, or pass a clone.";

template <typename Test>
Ranks ranksWhere(const Summaries& summaries, Test test) {
  Ranks ranks;
  for (const auto& [rank, summary] : summaries) {
    if (test(*summary)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

const ValueSummary& anyOne(const Summaries& summaries) { return *summaries.begin()->second; }
std::string_view opName(const Summaries& summaries) {
  return info(anyOne(summaries).call->op).name;
}

std::string describe(const NonFinite& nonFinite) {
  std::vector<std::string> kinds;
  for (const auto& [count, kind] :
       {std::pair(nonFinite.nans, " NaN"), {nonFinite.infinities, " Inf"}}) {
    if (count != 0) {
      kinds.push_back(cat(count, kind));
    }
  }
  return cat(join(kinds, " and "), " in ",
             counted(static_cast<std::uint64_t>(nonFinite.total), "element"),
             ", the first at index ", nonFinite.first);
}

std::optional<Finding> touchedBuffers(const Summaries& summaries) {
  Finding finding{.suspects = ranksWhere(summaries, [](auto& s) { return !s.touched.empty(); })};
  if (finding.suspects.empty()) {
    return std::nullopt;
  }
  finding.summary = cat(rankList(finding.suspects), " wrote to the ",
                        summaries.at(finding.suspects.front())->touched, " of an async ",
                        opName(summaries), " that still needed it");
  finding.note(
      "changed_before_launch"_code,
      "its contents changed between the call and the launch. The write may have come through a "
      "view, .data, or another call that was still running");
  finding.help("wait_first"_code, kWaitFirst);
  return finding;
}

std::optional<Finding> nonFiniteInputs(const Summaries& summaries) {
  Finding finding{.suspects =
                      ranksWhere(summaries, [](auto& s) { return s.nonFiniteInput.any(); })};
  if (finding.suspects.empty()) {
    return std::nullopt;
  }
  const bool nan =
      !ranksWhere(summaries, [](auto& s) { return s.nonFiniteInput.nans != 0; }).empty();
  finding.summary = cat(rankList(finding.suspects), " brought ", nan ? "NaN" : "Inf", " to this ",
                        opName(summaries));
  for (std::size_t i = 0; i < std::min(finding.suspects.size(), kMostNotes); ++i) {
    const ValueSummary& summary = *summaries.at(finding.suspects[i]);
    const std::vector<std::string>& names = summary.parameters;
    finding.note("input_not_finite"_code, "rank ", finding.suspects[i], " has ",
                 describe(summary.nonFiniteInput),
                 names.empty() ? "" : "; the gradient is not finite for " + joinSome(names, 4));
  }
  if (finding.suspects.size() == summaries.size() && summaries.size() > 1) {
    finding.help(
        "shared_source"_code,
        "Every rank has it, so look in what they share: the weights, the loss or the step size.");
  } else {
    finding.help("own_source"_code, "Look at what ", rankList(finding.suspects),
                 " computed before this line, such as a mean over no samples or a bad input.");
  }
  return finding;
}

Finding overflow(const Summaries& summaries, const ValueSummary& holder) {
  return {
      .summary = cat("the sum overflows ", holder.call->tensors.front().dtype,
                     ", although every rank's input is finite"),
      .notes = {{"result_not_finite"_code, "the result has " + describe(holder.nonFiniteOutput)}},
      .helps = {{"scale_first"_code, cat("Divide by the number of ranks before the ",
                                         opName(summaries), ", or sum in a wider dtype.")}}};
}

/// Says which inputs a wrong sum is made of, where that can be told.
void explainSum(const Summaries& summaries, const SumCheck& check, const Sketch& output,
                Finding& finding) {
  if (const auto counts = check.multiplicities(output)) {
    std::array<Ranks, 3> byCount;
    auto count = counts->begin();
    for (const auto& [rank, summary] : summaries) {
      byCount.at(static_cast<std::size_t>(*count++)).push_back(rank);
    }
    const auto& [missing, once, twice] = byCount;
    if (twice.empty() && once.empty()) {
      finding.note("result_zero"_code, "the result is zero");
      return;
    }
    finding.suspects = without(ranksWhere(summaries, [](auto&) { return true; }), once);
    if (twice.empty()) {
      finding.note("ranks_left_out"_code, "this is the sum of ", rankList(once), " only");
    } else {
      finding.note("ranks_repeated"_code, rankList(twice), agree(twice, " was", " were"),
                   " counted twice",
                   missing.empty() ? "" : ", and " + rankList(missing) + " not at all");
    }
  } else if (const auto shares = check.shares(output)) {
    finding.note("share_of_sum"_code, "the result is ", *shares, "/", summaries.size(),
                 " of the right one. The inputs are too alike to tell whose were ",
                 std::cmp_less(*shares, summaries.size()) ? "left out" : "repeated");
  } else if (const double error = check.relativeError(output); std::isfinite(error) && error > 0) {
    finding.note("size_of_error"_code, "the error is about ", std::setprecision(2), error,
                 " times the size of the right result, more than rounding can cause");
  }
}

/// The ranks that hold the same all_reduce result.
std::vector<Ranks> copies(const Summaries& summaries) {
  std::map<std::uint64_t, Ranks> byChecksum;
  for (const auto& [rank, summary] : summaries) {
    if (summary->copy) {
      byChecksum[*summary->copy].push_back(rank);
    }
  }
  std::vector<Ranks> classes;
  for (auto& [checksum, ranks] : byChecksum) {
    classes.push_back(std::move(ranks));
  }
  return classes;
}

Finding differingCopies(const Summaries& summaries, const Ranks& odd) {
  return {.suspects = odd,
          .summary = odd.empty()
                         ? cat("the ranks hold different results of this ", opName(summaries))
                         : cat("the result of this ", opName(summaries), " on ", rankList(odd),
                               " differs from the other ranks'")};
}

std::optional<Finding> wrongSum(const Summaries& summaries, const SumCheck& check) {
  const std::vector<Ranks> classes = copies(summaries);
  if (classes.size() > 1) {
    Ranks wrong = ranksWhere(summaries, [&](auto& s) { return !check.accepts(s.output); });
    const bool someRight = !wrong.empty() && wrong.size() < summaries.size();
    Finding finding = differingCopies(summaries, someRight ? wrong : minority(classes));
    if (!wrong.empty()) {
      Finding account;
      explainSum(summaries, check, summaries.at(wrong.front())->output, account);
      for (const Sentence& note : account.notes) {
        finding.note(note.code, "on rank ", wrong.front(), ", ", note.text);
      }
    }
    return finding;
  }
  // A reduce leaves its result on one rank, and a reduce_scatter a part of it on each.
  Sketch output = classes.empty() ? Sketch{} : anyOne(summaries).output;
  for (const auto& [rank, summary] : summaries) {
    output.add(classes.empty() ? summary->output : Sketch{});
  }
  if (check.accepts(output)) {
    return std::nullopt;
  }
  Finding finding{
      .summary = cat("the result of this ", opName(summaries), " does not follow from its inputs")};
  explainSum(summaries, check, output, finding);
  return finding;
}

std::optional<Finding> wrongPieces(const Summaries& summaries) {
  Finding finding;
  std::map<std::pair<Rank, Rank>, std::uint64_t> sent;
  for (const auto& [from, summary] : summaries) {
    for (const Piece& piece : summary->sent) {
      sent[{from, piece.peer}] = piece.checksum;
    }
  }
  Ranks senders;
  Ranks receivers;
  for (const auto& [to, summary] : summaries) {
    for (const Piece& piece : summary->received) {
      auto expected = sent.find({piece.peer, to});
      expected = expected != sent.end() ? expected : sent.find({piece.peer, kAnyRank});
      if (expected == sent.end() || expected->second == piece.checksum) {
        continue;
      }
      senders.push_back(piece.peer);
      receivers.push_back(to);
      if (finding.notes.size() < kMostNotes) {
        const auto origin = std::ranges::find_if(
            sent, [&](const auto& entry) { return entry.second == piece.checksum; });
        finding.note("piece_differs"_code, "what rank ", to, " got from rank ", piece.peer,
                     " is not what that rank passed",
                     origin == sent.end() || origin->first.first == piece.peer
                         ? ""
                         : cat(", but what rank ", origin->first.first, " did"));
      }
    }
  }
  if (receivers.empty()) {
    return std::nullopt;
  }
  senders = sorted(std::move(senders));
  receivers = sorted(std::move(receivers));
  // One sender whose data is wrong everywhere is a likelier cause than all its receivers.
  const bool atSource = senders.size() == 1 && receivers.size() > 1;
  finding.suspects = atSource ? senders : receivers.size() == 1 ? receivers : Ranks{};
  finding.summary = cat(rankList(receivers), " received other data than was sent");
  return finding;
}

std::optional<Finding> wrongResult(const Summaries& summaries,
                                   const std::optional<SumCheck>& check) {
  std::optional<Finding> finding = check ? wrongSum(summaries, *check) : wrongPieces(summaries);
  if (const std::vector<Ranks> classes = copies(summaries); !finding && classes.size() > 1) {
    finding = differingCopies(summaries, minority(classes));
  }
  if (!finding) {
    return std::nullopt;
  }
  if (Ranks writers = ranksWhere(summaries, [](auto& s) { return s.rewritten; });
      !writers.empty()) {
    finding->note("written_in_flight"_code, rankList(writers),
                  " wrote to this tensor, or beside it, while the call was running");
    finding->help("wait_first"_code, kWaitFirst);
    finding->suspects = std::move(writers);
  } else {
    finding->help(
        "below_the_program"_code,
        "The calls match, so a buffer was written while the call ran, or else the backend, the "
        "network or the memory is at fault.");
  }
  return finding;
}

std::optional<Finding> firstFault(const Summaries& summaries) {
  if (auto finding = touchedBuffers(summaries)) {
    return finding;
  }
  const auto all = [&](auto test) {
    return ranksWhere(summaries, test).size() == summaries.size();
  };
  const bool result = all([](auto& s) { return s.checks.result; });
  const bool finite = all([](auto& s) { return s.checks.finite && !s.scaled; });
  std::deque<Sketch> weighted;
  std::optional<SumCheck> check;
  if (all([](auto& s) { return s.arithmetic.has_value(); })) {
    Arithmetic arithmetic = *anyOne(summaries).arithmetic;
    const bool oneFactor = all([&](auto& s) { return s.arithmetic->factor == arithmetic.factor; });
    // A weighted sum is a plain sum of scaled inputs. A factor of 2 allows for their rounding.
    arithmetic.factor = oneFactor ? arithmetic.factor : 2;
    std::vector<const Sketch*> inputs;
    for (const auto& [rank, summary] : summaries) {
      inputs.push_back(oneFactor ? &summary->input
                                 : &weighted.emplace_back(summary->input.times(
                                       summary->arithmetic->factor / arithmetic.factor)));
    }
    check.emplace(std::move(inputs), arithmetic);
  }
  if (check && finite) {
    if (auto finding = nonFiniteInputs(summaries)) {
      return finding;
    }
    for (const auto& [rank, summary] : summaries) {
      if (summary->nonFiniteOutput.any() && check->explainsOverflow(summary->output)) {
        return overflow(summaries, *summary);
      }
    }
  }
  return result ? wrongResult(summaries, check) : std::nullopt;
}

}  // namespace

std::optional<Finding> diagnoseValues(const Summaries& summaries) {
  std::optional<Finding> finding = firstFault(summaries);
  if (!finding) {
    return std::nullopt;
  }
  finding->kind = Kind::BadValue;
  finding->outcome = "Do not use the tensors of this call.";
  for (const auto& [rank, summary] : summaries) {
    addRow(finding->rows, {.ranks = {rank}, .call = summary->call});
  }
  return finding;
}

}  // namespace checked_nccl
