#include "core/report/suppressions.hpp"

#include <gmock/gmock.h>

namespace checked_nccl::test::suppressions {
namespace {

bool fits(const std::string& pattern) {
  const SitePtr site = makeSite({{"/env/site-packages/vendor/sync.py", 12, "reduce_metrics", true},
                                 {"/src/train.py", 88, "main"}});
  return Suppressions("finite:" + pattern).exempts("finite", site);
}

TEST(Suppressions, APatternFitsAFunctionOrWholePartsOfAPath) {
  for (const char* pattern :
       {"reduce_metrics", "reduce_*", "main", "\xC2\xA0main", "sync.py", "vendor", "vendor/",
        "vendor/*.py", "*/vendor/*", "/src/train.py", "train.py:88", "*", "Vendor", "\"SYNC.py\"",
        "train.py : 88", " \u201cmain\u201d "}) {
    EXPECT_TRUE(fits(pattern)) << pattern;
  }
  for (const char* pattern : {"reduce", "ync.py", "vend", "train.py:8", "sync.py:88"}) {
    EXPECT_FALSE(fits(pattern)) << pattern;
  }
}

TEST(Suppressions, ACallsiteRuleExemptsTheVoteOnlyWhereSitesAreErrors) {
  for (const bool strict : {false, true}) {
    Call call{.site = makeSite({{"/src/train.py", 88, "main"}})};
    Suppressions("callsite:train.py", strict).mark(call);
    EXPECT_EQ(call.options.anySite, strict);
  }
}

TEST(Suppressions, ABadLineIsNamedWithItsNumber) {
  const auto errorOf = [](const std::string& text) -> std::string {
    try {
      const Suppressions unused(text);
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "";
  };
  using testing::StartsWith;
  EXPECT_EQ(errorOf("\xEF\xBB\xBF# a: b\r\n\t\r\n MISUSE :\tx.py # why\r"), "");
  EXPECT_THAT(errorOf("misuse:a\r\rsync.py"),
              StartsWith("line 3: \"sync.py\" is not kind:pattern"));
  EXPECT_THAT(errorOf("\nmisuse: # all"), StartsWith("line 2: \"misuse:\" is not"));
  EXPECT_THAT(errorOf("\x1b[2J:a"), StartsWith("line 1: \"\\x1b[2j\" is not a kind"));
  EXPECT_THAT(errorOf({"\xFF\xFEm\0i\0", 6}), StartsWith("line 1: this is not plain text"));
}

}  // namespace
}  // namespace checked_nccl::test::suppressions
