#include <algorithm>
#include <ctime>
#include <iomanip>
#include <utility>

#include "core/base/ranks.hpp"
#include "core/report/report.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kMostRows = 8;
constexpr std::size_t kMostFrames = 4;
constexpr std::size_t kMostPastCallsShown = 3;
constexpr std::size_t kWidestCall = 64;
constexpr std::size_t kMostSplitFrames = 3;
constexpr std::size_t kMostLocatedShown = 4;

std::string padded(std::string text, std::size_t width) {
  text.resize(std::max(width, text.size() + 1), ' ');
  return text;
}

std::string frameLine(const Frame& frame) {
  return printable(cat(place(frame), " in ", frame.function));
}

/// The user's own frames, and then the library frame that made the call for them.
std::vector<std::string> stackLines(const Stack& stack) {
  const bool anyOwn = std::any_of(stack.begin(), stack.end(), [](auto& f) { return !f.library; });
  std::vector<std::string> lines;
  for (const Frame& frame : stack) {
    if ((!frame.library || !anyOwn) && lines.size() < kMostFrames) {
      lines.push_back(frameLine(frame));
    }
  }
  if (anyOwn && stack.front().library) {
    lines.push_back("through " + frameLine(stack.front()));
  }
  return lines;
}

struct Cell {
  std::vector<std::string> what;
  std::vector<std::string> where;
};

Cell cellFor(const Row& row, const Finding& finding) {
  if (!row.call) {
    return {{printable(row.state.text)}, stackLines(row.stack)};
  }
  const Spelling spelling = spell(*row.call, finding.marked);
  Cell cell{{printable(spelling.text)}, stackLines(row.call->site->stack)};
  const bool suspect =
      finding.suspects.empty() ||
      std::binary_search(finding.suspects.begin(), finding.suspects.end(), row.ranks.front());
  if (suspect && spelling.markLength != 0) {
    cell.what.push_back(std::string(spelling.markStart, ' ') +
                        std::string(spelling.markLength, '^'));
  }
  const std::string via = inside(row.call->site->origin);
  const std::string thread = row.call->thread.value_or("");
  for (const std::string& line :
       {via.empty() ? via : "inside " + via, row.call->purpose.text,
        thread.empty() ? thread : cat("on thread \"", thread, "\""), row.state.text}) {
    if (!line.empty()) {
      cell.what.push_back(printable(line));
    }
  }
  if (cell.where.empty()) {
    cell.where.emplace_back("(no frame of the program's own)");
  }
  return cell;
}

std::string table(const Finding& finding) {
  const std::size_t shown = std::min(finding.rows.size(), kMostRows);
  std::vector<Cell> cells;
  std::size_t rankWidth = 0;
  std::size_t whatWidth = 0;
  for (std::size_t i = 0; i < shown; ++i) {
    const Cell& cell = cells.emplace_back(cellFor(finding.rows[i], finding));
    rankWidth = std::max(rankWidth, rankList(finding.rows[i].ranks).size() + 3);
    for (std::size_t line = 0; line < std::min(cell.what.size(), cell.where.size()); ++line) {
      whatWidth = std::max(whatWidth, cell.what[line].size() + 3);
    }
  }
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    auto& [what, where] = cells[i];
    if (whatWidth > kWidestCall) {  // Too wide for two columns: put the stack underneath.
      for (const std::string& line : where) {
        what.push_back("  " + line);
      }
      where.clear();
    }
    what.resize(std::max(what.size(), where.size()));
    for (std::size_t line = 0; line < what.size(); ++line) {
      text += "  " + padded(line == 0 ? rankList(finding.rows[i].ranks) : "", rankWidth);
      text += line < where.size() ? padded(what[line], whatWidth) + where[line] : what[line];
      text += '\n';
    }
  }
  if (shown < finding.rows.size()) {
    text += cat("  ... and ", finding.rows.size() - shown, " more in the JSON report\n");
  }
  return text;
}

std::string partings(const std::vector<Row>& rows) {
  const std::size_t shown = std::min(rows.size(), kMostRows);
  std::size_t width = 0;
  for (std::size_t i = 0; i < shown; ++i) {
    width = std::max(width, rankList(rows[i].ranks).size() + 3);
  }
  std::string text;
  for (std::size_t i = 0; i < shown; ++i) {
    std::string ranks = rankList(rows[i].ranks);
    for (const Frame& frame : splitPointOf(rows[i], rows)) {
      const std::string lead = ranks.empty() ? "then " : "";
      text += cat("    ", padded(std::exchange(ranks, {}), width), lead, frameLine(frame), "\n");
    }
  }
  return text.empty() ? text : "  where the stacks part:\n" + text + "\n";
}

/// The time, and where the suspects run. With no suspects, the first of the other ranks.
std::string whenAndWhere(const Finding& finding) {
  std::vector<std::string> parts;
  for (const Process& process : finding.processes) {
    if (finding.suspects.empty() || contains(finding.suspects, process.rank)) {
      parts.push_back(cat("rank ", process.rank, " is pid ", process.pid, " on ", process.host));
    }
  }
  const bool cut = parts.size() > kMostLocatedShown;
  parts.resize(std::min(parts.size(), kMostLocatedShown));
  return printable(cat("  seen: ", utc(*finding.sinceEpoch), parts.empty() ? "" : "; ", join(parts),
                       cut ? ", ..." : "")) +
         "\n";
}

std::string recentCalls(const std::vector<PastCall>& history) {
  std::string text;
  for (std::size_t i = history.size() - std::min(history.size(), kMostPastCallsShown);
       i < history.size(); ++i) {
    const auto& [seq, rows] = history[i];
    for (std::size_t j = 0; j < std::min<std::size_t>(rows.size(), 3); ++j) {
      const Call& call = *rows[j].call;
      const Stack splitPoint = splitPointOf(rows[j], rows);
      const std::string& name = call.purpose.value.best();
      const bool parts =
          !splitPoint.empty() && place(call.site->stack) != place(splitPoint.front());
      text +=
          printable(cat("    ", padded(j == 0 ? cat("call ", seq) : "", 10), spell(call).text,
                        name.empty() ? "" : cat(" of \"", name, "\""), " at ",
                        parts ? cat(place(call.site->stack), " through ", place(splitPoint.front()))
                              : fullPlace(call.site->stack),
                        rows.size() > 1 ? " on " + rankList(rows[j].ranks) : "")) +
          "\n";
    }
  }
  return text.empty() ? text : "  before that:\n" + text + "\n";
}

}  // namespace

std::string inside(const Origin& origin) {
  return cat(origin.via, origin.via.empty() || origin.feature == Feature::None ? "" : ", for ",
             origin.feature == Feature::None ? "" : info(origin.feature).name);
}

std::string utc(Time sinceEpoch) {
  const auto milliseconds = sinceEpoch / std::chrono::milliseconds(1);
  const std::time_t whole = milliseconds / 1000;
  std::tm parts{};
  ::gmtime_r(&whole, &parts);
  return cat(std::put_time(&parts, "%FT%T."), std::setfill('0'), std::setw(3), milliseconds % 1000,
             "Z");
}

Stack splitPointOf(const Row& row, const std::vector<Row>& rows) {
  std::optional<std::size_t> at;
  // The innermost fork is the one that tells it from the stack most like it.
  for (std::size_t i = 0; row.call && i < std::min(rows.size(), kMostRows); ++i) {
    if (const auto fork =
            rows[i].call ? forkFrom(*row.call->site, *rows[i].call->site) : std::nullopt) {
      at = std::min(at.value_or(*fork), *fork);
    }
  }
  Stack frames;
  for (std::size_t left = at ? *at + 1 : 0;
       left > 0 && row.call->site->stack[left - 1].library && frames.size() < kMostSplitFrames;
       --left) {
    frames.push_back(row.call->site->stack[left - 1]);
  }
  return frames;
}

std::string layOut(const Finding& finding, const std::string& headline, bool withHistory) {
  std::string text = cat("checked_nccl: ", printable(headline), "\n\n");
  text += finding.rows.empty() ? "" : table(finding) + "\n";
  text += partings(finding.rows);
  text += withHistory ? recentCalls(finding.history) : "";
  for (const Sentence& note : finding.notes) {
    text += "  note: " + printable(note.text) + "\n";
  }
  for (const Sentence& help : finding.helps) {
    text += "  help: " + printable(help.text) + "\n";
  }
  const bool oneLine = finding.rows.empty() && !info(finding.kind).namesKind;
  text += finding.sinceEpoch && !oneLine ? whenAndWhere(finding) : "";
  text += "  " + finding.outcome;
  text.erase(text.find_last_not_of(" \n") + 1);
  return text;
}

}  // namespace checked_nccl
