#include "core/base/text.hpp"

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <cmath>

namespace checked_nccl {
namespace {

/// The length of the printable UTF-8 character that `text` starts with, or 0.
std::size_t printableLength(std::string_view text) {
  auto end = text.begin();
  const auto code = boost::locale::utf::utf_traits<char>::decode(end, text.end());
  const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  const bool shown = boost::locale::utf::is_valid_codepoint(code) && !control && !reorders;
  return shown ? static_cast<std::size_t>(end - text.begin()) : 0;
}

}  // namespace

std::string joinSome(const std::vector<std::string>& items, std::size_t most) {
  if (items.size() <= most) {
    return join(items);
  }
  const std::vector<std::string> some(items.begin(), items.begin() + static_cast<long>(most));
  return cat(join(some), " and ", items.size() - most, " more");
}

std::string rankList(Ranks ranks) {
  constexpr std::size_t kMostRuns = 6;
  std::sort(ranks.begin(), ranks.end());
  std::vector<std::string> runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.push_back(cat("... (", ranks.size(), " in all)"));
      break;
    }
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    runs.push_back(first == last ? cat(ranks[first]) : cat(ranks[first], "-", ranks[last]));
  }
  return agree(ranks, "rank ", "ranks ") + join(runs, ",");
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return cat(count, " ", noun, count == 1 ? "" : "s");
}

std::string seconds(Time duration) {
  const double value = std::chrono::duration<double>(duration).count();
  return value < 10 ? cat(std::round(value * 100) / 100, " s") : cat(std::llround(value), " s");
}

std::string_view baseName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string safe;
  while (!text.empty()) {
    const std::size_t length = printableLength(text);
    const auto byte = static_cast<unsigned char>(text.front());
    if (length != 0) {
      safe += text.substr(0, length);
    } else if (byte == '\n') {
      safe += "\\n";
    } else {
      safe += {'\\', 'x', kDigits[byte >> 4U], kDigits[byte & 0xfU]};
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return safe;
}

}  // namespace checked_nccl
