#include "core/report/report.hpp"

#include <algorithm>
#include <array>

#include "core/base/text.hpp"
#include "core/report/json.hpp"

namespace checked_nccl {
namespace {

constexpr int kReportFormat = 1;
constexpr std::size_t kMostRows = 8;
constexpr std::size_t kMostFrames = 4;
constexpr std::size_t kMostPastCallsShown = 3;
constexpr std::size_t kWidestCall = 64;

constexpr auto kKinds = std::to_array<KindInfo>({
    {.kind = Kind::Mismatch, .name = "mismatch", .outOfStep = true},
    {.kind = Kind::Skipped, .name = "skipped", .outOfStep = true},
    {.kind = Kind::Callsite, .name = "callsite"},
    {.kind = Kind::InvalidCall, .name = "invalid_call"},
    {.kind = Kind::RankLost, .name = "rank_lost", .urgent = true},
    {.kind = Kind::Deadlock, .name = "deadlock", .namesCall = false, .notesDivergence = false},
    {.kind = Kind::Timeout, .name = "timeout"},
    {.kind = Kind::BadValue, .name = "bad_value", .notesDivergence = false},
    {.kind = Kind::InternalError, .name = "internal_error", .urgent = true, .namesCall = false},
});
static_assert(coversEnum(kKinds, &KindInfo::kind), "kKinds needs one row for each Kind, in order");

bool sameStack(const Stack& a, const Stack& b) {
  return std::ranges::equal(a, b, [](const Frame& x, const Frame& y) {
    return x.line == y.line && baseName(x.file) == baseName(y.file);
  });
}

bool sameRow(const Row& a, const Row& b) {
  if (a.state != b.state || (a.call == nullptr) != (b.call == nullptr)) {
    return false;
  }
  if (!a.call) {
    return sameStack(a.stack, b.stack);
  }
  const Call& x = *a.call;
  const Call& y = *b.call;
  return x.site->hash == y.site->hash && x.op == y.op && x.device == y.device &&
         sameList(x.tensors, y.tensors) && sameList(x.form.whole, y.form.whole) &&
         x.form.sends == y.form.sends && x.form.recvs == y.form.recvs && x.tag == y.tag &&
         x.creation.child == y.creation.child && x.reduction.factor == y.reduction.factor &&
         x.marks.unchecked == y.marks.unchecked && x.flaw.why == y.flaw.why &&
         x.marks.label == y.marks.label && x.purpose.text == y.purpose.text &&
         difference(x, y) == Field::None;
}

std::string padded(std::string text, std::size_t width) {
  text.resize(std::max(width, text.size() + 1), ' ');
  return text;
}

/// The user's own frames, and then the library frame that made the call for them.
std::vector<std::string> stackLines(const Stack& stack) {
  const bool anyOwn = std::any_of(stack.begin(), stack.end(), [](auto& f) { return !f.library; });
  std::vector<std::string> lines;
  for (const Frame& frame : stack) {
    if ((!frame.library || !anyOwn) && lines.size() < kMostFrames) {
      lines.push_back(printable(cat(place(frame), " in ", frame.function)));
    }
  }
  if (anyOwn && stack.front().library) {
    lines.push_back(printable(cat("through ", place(stack[0]), " in ", stack[0].function)));
  }
  return lines;
}

struct Cell {
  std::vector<std::string> what;
  std::vector<std::string> where;
};

Cell cellFor(const Row& row, const Finding& finding) {
  if (!row.call) {
    return {{printable(row.state)}, stackLines(row.stack)};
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
  const std::string& via = row.call->site->via;
  for (const std::string& line :
       {via.empty() ? via : "inside " + via, row.call->purpose.text, row.state}) {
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

std::string recentCalls(const std::vector<PastCall>& history) {
  std::string text;
  for (std::size_t i = history.size() - std::min(history.size(), kMostPastCallsShown);
       i < history.size(); ++i) {
    const auto& [seq, rows] = history[i];
    for (std::size_t j = 0; j < std::min<std::size_t>(rows.size(), 3); ++j) {
      text += printable(cat("    ", padded(j == 0 ? cat("call ", seq) : "", 10),
                            spell(*rows[j].call).text, " at ", place(rows[j].call->site->stack),
                            rows.size() > 1 ? " on " + rankList(rows[j].ranks) : "")) +
              "\n";
    }
  }
  return text.empty() ? text : "  before that:\n" + text + "\n";
}

std::string layOut(const Finding& finding, const std::string& headline, bool withHistory) {
  std::string text = cat("checked_nccl: ", printable(headline), "\n\n");
  text += finding.rows.empty() ? "" : table(finding) + "\n";
  text += withHistory ? recentCalls(finding.history) : "";
  for (const std::string& note : finding.notes) {
    text += "  note: " + printable(note) + "\n";
  }
  for (const std::string& help : finding.helps) {
    text += "  help: " + printable(help) + "\n";
  }
  text += "  " + finding.outcome;
  text.erase(text.find_last_not_of(" \n") + 1);
  return text;
}

/// The rows that hold a call, or those that hold none.
Json rowsToJson(const std::vector<Row>& rows, bool withCall) {
  Json list = Json::array();
  for (const Row& row : rows) {
    if (row.call && withCall) {
      list.push_back({{"ranks", row.ranks},
                      {"op", info(row.call->op).name},
                      {"call", spell(*row.call).text},
                      {"label", row.call->marks.label},
                      {"purpose", row.call->purpose.text},
                      {"state", row.state},
                      {"stack", toJson(row.call->site->stack)}});
    } else if (!row.call && !withCall) {
      list.push_back({{"ranks", row.ranks}, {"state", row.state}, {"stack", toJson(row.stack)}});
    }
  }
  return list;
}

}  // namespace

const KindInfo& info(Kind kind) { return kKinds.at(static_cast<std::size_t>(kind)); }

void addRow(std::vector<Row>& rows, Row row) {
  const auto same = std::ranges::find_if(rows, [&](const Row& old) { return sameRow(old, row); });
  if (same == rows.end()) {
    rows.push_back(std::move(row));
  } else {
    same->ranks.insert(same->ranks.end(), row.ranks.begin(), row.ranks.end());
  }
}

std::string callName(const std::string& group, std::optional<Seq> seq) {
  if (!seq) {
    return cat("a message in group \"", group, "\"");
  }
  return cat(*seq == 0 ? "the making" : cat("call ", *seq), " of group \"", group, "\"");
}

ReportPtr render(const Finding& finding, std::uint64_t id) {
  const KindInfo& kind = info(finding.kind);
  const std::string at = kind.namesCall ? " at " + callName(finding.group, finding.seq) : "";
  const std::string headline =
      cat(kind.name, finding.warning ? " warning" : "", at, ": ", finding.summary);
  const bool urgent = finding.warning || kind.urgent;
  Report report{.id = id,
                .urgent = urgent,
                .warning = finding.warning,
                .text = layOut(finding, headline, true)};

  Json history = Json::array();
  for (const PastCall& past : finding.history) {
    history.push_back({{"seq", past.seq}, {"calls", rowsToJson(past.rows, true)}});
  }
  const Json json = {{"format", kReportFormat},
                     {"kind", kind.name},
                     {"severity", finding.warning ? "warning" : "error"},
                     {"suspects", finding.suspects},
                     {"group", finding.group},
                     {"seq", finding.seq ? Json(*finding.seq) : Json()},
                     {"calls", rowsToJson(finding.rows, true)},
                     {"absent", rowsToJson(finding.rows, false)},
                     {"history", history},
                     {"notes", finding.notes},
                     {"helps", finding.helps},
                     {"text", report.text}};
  report.json = dump(json, 1);
  return std::make_shared<const Report>(std::move(report));
}

std::string renderNotice(const Finding& finding, const std::string& headline) {
  return layOut(finding, headline, false);
}

}  // namespace checked_nccl
