#include "core/report/report.hpp"

#include <algorithm>
#include <array>
#include <ctime>
#include <iomanip>

#include "core/base/ranks.hpp"
#include "core/base/text.hpp"
#include "core/report/json.hpp"

namespace checked_nccl {
namespace {

constexpr int kReportFormat = 1;
constexpr std::size_t kMostRows = 8;
constexpr std::size_t kMostFrames = 4;
constexpr std::size_t kMostPastCallsShown = 3;
constexpr std::size_t kWidestCall = 64;
constexpr std::size_t kMostPartingFrames = 3;
constexpr std::size_t kMostLocated = 256;
constexpr std::size_t kMostLocatedShown = 4;

constexpr auto kKinds = std::to_array<KindInfo>({
    {.kind = Kind::Mismatch, .name = "mismatch", .outOfStep = true},
    {.kind = Kind::Skipped, .name = "skipped", .outOfStep = true},
    {.kind = Kind::Callsite, .name = "callsite", .outOfStep = true},
    {.kind = Kind::InvalidCall, .name = "invalid_call"},
    {.kind = Kind::RankLost, .name = "rank_lost", .urgent = true},
    {.kind = Kind::Deadlock, .name = "deadlock", .namesCall = false, .notesDivergence = false},
    {.kind = Kind::Timeout, .name = "timeout"},
    {.kind = Kind::BadValue, .name = "bad_value", .notesDivergence = false},
    {.kind = Kind::InternalError, .name = "internal_error", .urgent = true, .namesCall = false},
    {.kind = Kind::Startup, .name = "startup", .namesCall = false},
});
static_assert(coversEnum(kKinds, &KindInfo::kind), "kKinds needs one row for each Kind, in order");

bool sameStack(const Stack& a, const Stack& b) {
  return std::ranges::equal(a, b, [](const Frame& x, const Frame& y) {
    return x.line == y.line && baseName(x.file) == baseName(y.file);
  });
}

bool sameRow(const Row& a, const Row& b) {
  if (a.state.text != b.state.text || (a.call == nullptr) != (b.call == nullptr)) {
    return false;
  }
  if (!a.call) {
    return sameStack(a.stack, b.stack);
  }
  const Call& x = *a.call;
  const Call& y = *b.call;
  return x.site->path == y.site->path && x.site->origin.feature == y.site->origin.feature &&
         x.thread.value_or("") == y.thread.value_or("") && x.op == y.op && x.device == y.device &&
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

/// "gather_object, for torch.distributed.checkpoint.save"
std::string inside(const Origin& origin) {
  return cat(origin.via, origin.via.empty() || origin.feature == Feature::None ? "" : ", for ",
             origin.feature == Feature::None ? "" : info(origin.feature).name);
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
    for (const Frame& frame : partingOf(rows[i], rows)) {
      const std::string lead = ranks.empty() ? "then " : "";
      text += cat("    ", padded(std::exchange(ranks, {}), width), lead, frameLine(frame), "\n");
    }
  }
  return text.empty() ? text : "  where the stacks part:\n" + text + "\n";
}

/// "2026-01-31T09:30:00.250Z"
std::string utc(Time sinceEpoch) {
  const auto milliseconds = sinceEpoch / std::chrono::milliseconds(1);
  const std::time_t whole = milliseconds / 1000;
  std::tm parts{};
  ::gmtime_r(&whole, &parts);
  return cat(std::put_time(&parts, "%FT%T."), std::setfill('0'), std::setw(3), milliseconds % 1000,
             "Z");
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
      const Stack parting = partingOf(rows[j], rows);
      const std::string& name = call.purpose.value.best();
      const bool parts = !parting.empty() && place(call.site->stack) != place(parting.front());
      text +=
          printable(cat("    ", padded(j == 0 ? cat("call ", seq) : "", 10), spell(call).text,
                        name.empty() ? "" : cat(" of \"", name, "\""), " at ",
                        parts ? cat(place(call.site->stack), " through ", place(parting.front()))
                              : fullPlace(call.site->stack),
                        rows.size() > 1 ? " on " + rankList(rows[j].ranks) : "")) +
          "\n";
    }
  }
  return text.empty() ? text : "  before that:\n" + text + "\n";
}

std::string layOut(const Finding& finding, const std::string& headline, bool withHistory) {
  std::string text = cat("checked_nccl: ", printable(headline), "\n\n");
  text += finding.rows.empty() ? "" : table(finding) + "\n";
  text += partings(finding.rows);
  text += withHistory ? recentCalls(finding.history) : "";
  for (const Remark& note : finding.notes) {
    text += "  note: " + printable(note.text) + "\n";
  }
  for (const Remark& help : finding.helps) {
    text += "  help: " + printable(help.text) + "\n";
  }
  text += finding.sinceEpoch ? whenAndWhere(finding) : "";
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
                      {"inside", inside(row.call->site->origin)},
                      {"thread", row.call->thread.value_or("")},
                      {"state", row.state.text},
                      {"state_code", row.state.code.name},
                      {"stack", toJson(row.call->site->stack)},
                      {"parting", toJson(partingOf(row, rows))}});
    } else if (!row.call && !withCall) {
      list.push_back({{"ranks", row.ranks},
                      {"state", row.state.text},
                      {"state_code", row.state.code.name},
                      {"stack", toJson(row.stack)}});
    }
  }
  return list;
}

void addRemarks(Json& json, const std::string& noun, const std::vector<Remark>& remarks) {
  Json texts = Json::array();
  Json codes = Json::array();
  for (const Remark& remark : remarks) {
    texts.push_back(remark.text);
    codes.push_back(remark.code.name);
  }
  json[noun + "s"] = texts;
  json[noun + "_codes"] = codes;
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

Stack partingOf(const Row& row, const std::vector<Row>& rows) {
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
       left > 0 && row.call->site->stack[left - 1].library && frames.size() < kMostPartingFrames;
       --left) {
    frames.push_back(row.call->site->stack[left - 1]);
  }
  return frames;
}

Ranks ranksToLocate(const Finding& finding) {
  Ranks named;
  for (const Row& row : finding.rows) {
    append(named, row.ranks);
  }
  Ranks ranks = finding.suspects;
  append(ranks, without(sorted(std::move(named)), finding.suspects));
  ranks.resize(std::min(ranks.size(), kMostLocated));
  return ranks;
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
  Json json = {{"format", kReportFormat},
               {"kind", kind.name},
               {"severity", finding.warning ? "warning" : "error"},
               {"suspects", finding.suspects},
               {"group", finding.group},
               {"seq", finding.seq ? Json(*finding.seq) : Json()},
               {"calls", rowsToJson(finding.rows, true)},
               {"absent", rowsToJson(finding.rows, false)},
               {"history", history},
               {"time", finding.sinceEpoch ? Json(utc(*finding.sinceEpoch)) : Json()},
               {"processes", Json::array()}};
  for (const auto& [rank, host, pid] : finding.processes) {
    json["processes"].push_back({{"rank", rank}, {"host", host}, {"pid", pid}});
  }
  addRemarks(json, "note", finding.notes);
  addRemarks(json, "help", finding.helps);
  json["text"] = report.text;
  report.json = dump(json, 1);
  return std::make_shared<const Report>(std::move(report));
}

std::string renderNotice(const Finding& finding, const std::string& headline) {
  return layOut(finding, headline, false);
}

}  // namespace checked_nccl
