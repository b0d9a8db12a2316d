#pragma once

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/text.hpp"

namespace checked_nccl {

/// The checker's own bug. The runtime turns it into an `internal_error` report.
class BrokenInvariant : public std::logic_error {
 public:
  using logic_error::logic_error;
};

[[noreturn, gnu::cold]] inline void breakInvariant(const char* text, const char* file, int line) {
  throw BrokenInvariant(cat("the invariant `", text, "` broke at ", baseName(file), ":", line));
}

/// On in every build.
#define INVARIANT(condition) \
  ((condition) ? void() : ::checked_nccl::breakInvariant(#condition, __FILE__, __LINE__))

/// A branch that few runs take. The simulation fails unless its runs reach every one.
struct RareBranch {
  explicit RareBranch(const char* text) : name(text) { all().push_back(this); }
  static std::vector<RareBranch*>& all() {
    static std::vector<RareBranch*> branches;
    return branches;
  }

  const char* name;
  std::atomic<std::uint64_t> count = 0;
};

template <typename Name>
inline RareBranch rareBranch{Name{}()};

#define RARE_BRANCH(name)                                \
  [] {                                                   \
    constexpr auto kName = [] { return name; };          \
    ++::checked_nccl::rareBranch<decltype(kName)>.count; \
  }()

}  // namespace checked_nccl
