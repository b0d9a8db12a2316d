#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace checked_nccl {

struct Frame {
  std::string file;
  int line = 0;
  std::string function;
  bool library = false;  ///< In an installed package: shown only after the user's own frames.
};

/// Innermost frame first. Frames of torch and of Python's standard library are left out.
using Stack = std::vector<Frame>;

inline constexpr std::size_t kSiteDepth = 6;

/// One hash per frame, innermost first, padded with 0. Folders play no part, so that hosts with
/// different install prefixes agree.
using SiteKey = std::array<std::uint32_t, kSiteDepth>;

/// Where a call was made. Immutable once built, and shared by every call from that place.
struct Site {
  Stack stack;
  std::string via;      ///< The torch function that made the call for the user, if not obvious.
  bool exempt = false;  ///< Made by DDP's Join, which stands in for another line on purpose.
  SiteKey key{};
  std::uint32_t hash = 0;  ///< Of `key`; 0 where there are no frames.
};
using SitePtr = std::shared_ptr<const Site>;

SitePtr makeSite(Stack stack, std::string via = {}, bool exempt = false);

/// The site of a call whose stack is not known. It equals every other site.
const SitePtr& unknownSite();

/// Two sites are the same where one stack is the inner part of the other.
bool sameSite(const SiteKey& a, const SiteKey& b);

/// "train.py:88"
std::string place(const Frame& frame);

/// The innermost line of the user's own code, or else the innermost line at all.
std::string place(const Stack& stack);

}  // namespace checked_nccl
