#include "core/call/site.hpp"

#include <algorithm>
#include <utility>

#include "core/base/hash.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {

SitePtr makeSite(Stack stack, std::string via, bool exempt) {
  Site site{.stack = std::move(stack), .via = std::move(via), .exempt = exempt};
  Hasher whole;
  for (std::size_t i = 0; i < std::min(site.stack.size(), kSiteDepth); ++i) {
    const Frame& frame = site.stack[i];
    site.key[i] =
        static_cast<std::uint32_t>(hashOf(baseName(frame.file), frame.line, frame.function));
    whole.add(site.key[i]);
  }
  site.hash = site.stack.empty() ? 0 : static_cast<std::uint32_t>(whole.finish());
  return std::make_shared<const Site>(std::move(site));
}

const SitePtr& unknownSite() {
  // Never destroyed: the monitor thread may outlive static destructors.
  static const auto* const site = new SitePtr(makeSite({}));
  return *site;
}

bool sameSite(const SiteKey& a, const SiteKey& b) {
  for (std::size_t i = 0; i < kSiteDepth && a[i] != 0 && b[i] != 0; ++i) {
    if (a[i] != b[i]) {
      return false;
    }
  }
  return true;
}

std::string place(const Frame& frame) { return cat(baseName(frame.file), ":", frame.line); }

std::string place(const Stack& stack) {
  if (stack.empty()) {
    return "an unknown line";
  }
  const auto own = std::find_if(stack.begin(), stack.end(), [](auto& f) { return !f.library; });
  return place(own == stack.end() ? stack.front() : *own);
}

}  // namespace checked_nccl
