#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "core/base/containers.hpp"
#include "core/report/report.hpp"

namespace checked_nccl {

/// How often a line of the file has applied.
struct Suppressed {
  std::size_t line = 0;
  std::string rule;
  std::uint64_t count = 0;
  bool ofWarnings = false;  ///< Otherwise it counts calls.
};

/// The rules of a file of suppressions, which docs/running.md describes. Thread-safe.
class Suppressions {
 public:
  static constexpr std::size_t kLargestFile = 1 << 20;

  /// Throws std::invalid_argument for a bad line, with its number first.
  /// With `strict`, calls from different lines are errors, so a `callsite` rule exempts calls.
  explicit Suppressions(std::string text, bool strict = false);

  /// Exempts a call from what the rules that fit its site name, before it votes.
  void mark(Call& call);

  /// Counts a call that has been made.
  void noteMade(const Call& call) {
    if (call.options.suppressedBy != 0) {
      ++rules_.at(call.options.suppressedBy - 1).count;
    }
  }

  /// Whether a rule of this kind fits, which is then counted.
  bool exempts(std::string_view kind, const SitePtr& site);
  bool drops(const Finding& warning);

  /// Of every rule.
  std::vector<Suppressed> counts() const;

 private:
  struct Rule {
    std::size_t line;
    std::string kind;
    std::string pattern;
    std::atomic<std::uint64_t> count = 0;
  };

  /// A place in `rules_`, plus 1; or 0.
  std::size_t find(std::string_view kind, const Stack& stack) const;
  std::size_t find(std::string_view kind, const SitePtr& site);
  bool count(std::size_t found);

  bool strict_;
  std::deque<Rule> rules_;
  std::mutex mutex_;  ///< Guards the cache.
  BoundedCache<std::map<std::pair<SitePtr, std::string>, std::size_t>, kMostCachedWeight> found_;
};

/// "2 warnings by line 3 (callsite:lib.py), ..."
std::string describe(const std::vector<Suppressed>& counts);

/// Names the rules that have applied, in a way that other ranks can read.
std::vector<std::uint64_t> usedRules(const std::vector<Suppressed>& counts);
/// "line 3 (callsite:lib.py), ...", or nothing.
std::string describeUnused(const std::vector<Suppressed>& counts,
                           const std::vector<std::uint64_t>& used);

}  // namespace checked_nccl
