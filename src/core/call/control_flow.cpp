#include "core/call/control_flow.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

namespace checked_nccl {
namespace {

bool beginsWith(std::string_view text, std::initializer_list<std::string_view> words) {
  text.remove_prefix(text.starts_with("async ") ? 6 : 0);
  const auto end = std::ranges::find_if(
      text, [](unsigned char letter) { return std::isalnum(letter) == 0 && letter != '_'; });
  return std::ranges::count(words, std::string_view(text.begin(), end)) != 0;
}

/// Whether a statement is one of these, or has one as its body on the same line.
bool jumps(std::string_view text, std::initializer_list<std::string_view> words) {
  const std::size_t colon = beginsWith(text, {"if", "elif", "else"}) ? text.rfind(": ") : text.npos;
  return beginsWith(colon == text.npos ? text : text.substr(colon + 2), words);
}

std::string headerText(std::string_view text) {
  constexpr std::size_t kLongest = 72;
  text = text.substr(0, text.ends_with(':') ? text.size() - 1 : text.rfind(": "));
  return std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
}

/// The length of the string literal that `text` begins with.
std::size_t literalLength(std::string_view text) {
  const bool triple = text.starts_with(std::string(3, text.front()));
  const std::string_view quote = text.substr(0, triple ? 3 : 1);
  std::size_t at = quote.size();
  while (at < text.size() && !text.substr(at).starts_with(quote) && (triple || text[at] != '\n')) {
    at += text[at] == '\\' ? 2 : 1;
  }
  return std::min(at + quote.size(), text.size());
}

}  // namespace

ControlFlow::ControlFlow(std::string_view source) {
  source.remove_prefix(source.starts_with("\xef\xbb\xbf") ? 3 : 0);
  Statement next;
  int line = 1;
  int depth = 0;
  bool continued = false;
  const auto end = [&] {
    next.text.erase(next.text.find_last_not_of(' ') + 1);
    if (!next.text.empty()) {
      statements_.push_back(std::move(next));
    }
    next = {};
  };
  while (!source.empty()) {
    const char letter = source.front();
    std::size_t length = 1;
    if (letter == '#') {
      length = std::min(source.find('\n'), source.size());
    } else if (letter == '\n' && !std::exchange(continued, false) && depth <= 0) {
      end();
    } else if (letter == '\\' || std::isspace(static_cast<unsigned char>(letter)) != 0) {
      continued = continued || letter == '\\';
      next.indent += next.text.empty() ? 1 : 0;
      next.text += next.text.empty() || next.text.ends_with(' ') ? "" : " ";
    } else {
      length = letter == '"' || letter == '\'' ? literalLength(source) : 1;
      depth += std::string_view("([{").find(letter) != std::string_view::npos ? 1 : 0;
      depth -= std::string_view(")]}").find(letter) != std::string_view::npos ? 1 : 0;
      next.line = next.text.empty() ? line : next.line;
      next.text += source.substr(0, length);
      next.last = line + static_cast<int>(std::ranges::count(source.substr(0, length), '\n'));
    }
    line += static_cast<int>(std::ranges::count(source.substr(0, length), '\n'));
    source.remove_prefix(length);
  }
  end();
}

std::size_t ControlFlow::endOfBody(std::size_t header) const {
  std::size_t end = header + 1;
  while (end < statements_.size() && statements_[end].indent > statements_[header].indent) {
    ++end;
  }
  return end;
}

int ControlFlow::escapeFrom(std::size_t loop) const {
  std::size_t innerLoopEnd = 0;
  for (std::size_t i = loop + 1, end = endOfBody(loop); i < end; ++i) {
    const std::string& text = statements_[i].text;
    if (jumps(text, {"return", "except"}) || text.find("exit(") != text.npos ||
        (i >= innerLoopEnd && jumps(text, {"break", "continue"}))) {
      return statements_[i].line;
    }
    if (beginsWith(text, {"def"})) {
      i = endOfBody(i) - 1;
    } else if (i >= innerLoopEnd && beginsWith(text, {"for", "while"})) {
      innerLoopEnd = endOfBody(i);
    }
  }
  return 0;
}

/// Empty for a header that is no branch. An `else` or `elif` is shown with its `if`.
std::string ControlFlow::branchText(std::size_t header) const {
  const Statement& own = statements_[header];
  if (!beginsWith(own.text, {"else", "elif"})) {
    return beginsWith(own.text, {"if", "except", "case"}) ? headerText(own.text) : "";
  }
  while (header-- > 0) {
    const Statement& earlier = statements_[header];
    if (earlier.indent <= own.indent && !beginsWith(earlier.text, {"elif"})) {
      return beginsWith(earlier.text, {"if"})
                 ? headerText(earlier.text) + ": ... " + headerText(own.text)
                 : "";
    }
  }
  return {};
}

std::vector<Clause> ControlFlow::around(int line) const {
  const auto after = std::ranges::upper_bound(statements_, line, {}, &Statement::line);
  if (after == statements_.begin()) {
    return {};
  }
  std::vector<Clause> clauses;
  auto at = static_cast<std::size_t>(after - statements_.begin()) - 1;
  const auto endOfBlock = [&](std::size_t member) {
    std::size_t end = member;
    while (end < statements_.size() && statements_[end].indent >= statements_[member].indent) {
      ++end;
    }
    return statements_[end - 1].last;
  };
  if (const Statement& own = statements_[at];
      !own.text.ends_with(':') && beginsWith(own.text, {"if", "elif", "else"})) {
    clauses.push_back({Clause::Type::Branch, own.line, own.last, branchText(at)});
  }
  for (std::size_t indent = statements_[at].indent; at-- > 0;) {
    const Statement& earlier = statements_[at];
    if (earlier.indent > indent) {
      continue;
    }
    const Statement& closing = statements_[endOfBody(at) - 1];
    if (earlier.indent == indent) {
      const bool ends = &closing == &earlier || closing.indent == statements_[at + 1].indent;
      if (beginsWith(earlier.text, {"if"}) && ends &&
          jumps(closing.text, {"return", "continue", "break"})) {
        clauses.push_back(
            {Clause::Type::Guard, earlier.line, endOfBlock(at), headerText(earlier.text)});
      }
      continue;
    }
    indent = earlier.indent;
    if (beginsWith(earlier.text, {"def", "class"})) {
      break;
    }
    if (beginsWith(earlier.text, {"for", "while"})) {
      clauses.push_back({Clause::Type::Loop, earlier.line, closing.last, headerText(earlier.text),
                         escapeFrom(at)});
    } else if (const std::size_t next = endOfBody(at);
               beginsWith(earlier.text, {"try"}) && next < statements_.size() &&
               beginsWith(statements_[next].text, {"except"})) {
      for (Clause& inner : clauses) {
        inner.escape = inner.type == Clause::Type::Loop && inner.escape == 0
                           ? statements_[next].line
                           : inner.escape;
      }
    } else if (std::string text = branchText(at); !text.empty()) {
      clauses.push_back({Clause::Type::Branch, earlier.line, closing.last, std::move(text)});
    }
  }
  return clauses;
}

}  // namespace checked_nccl
