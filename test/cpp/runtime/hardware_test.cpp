#include "os/hardware.hpp"

#include <gmock/gmock.h>

#include "runtime/monitor/reporter.hpp"

namespace checked_nccl::test::hardware {
namespace {

namespace fs = std::filesystem;

TEST(HardwareWatch, TellsOnlyOfPortsThatHaveChanged) {
  const fs::path folder = fs::path(testing::TempDir()) / cat("infiniband-", randomNumber());
  const auto setPort = [&](const char* adapter, const char* state, const char* downs) {
    ASSERT_FALSE(writeAtomically(folder / adapter / "ports/1/state", state));
    ASSERT_FALSE(writeAtomically(folder / adapter / "ports/1/counters/link_downed", downs));
  };
  const auto changesIn = [](HardwareWatch& watch) {
    std::vector<std::string> texts;
    for (const auto& [blame, text] : watch.changes()) {
      EXPECT_EQ(blame, Blame::Network);
      texts.push_back(text);
    }
    return texts;
  };
  HardwareWatch absent("", folder);
  for (const char* adapter : {"sound", "flaps", "falls", "vanishes"}) {
    setPort(adapter, "4: ACTIVE", "7");
  }
  setPort("unused", "1: DOWN", "0");
  setPort("uncounted", "4: ACTIVE", "N/A (no PMA)");
  HardwareWatch watch("", folder);
  EXPECT_THAT(changesIn(watch), testing::IsEmpty());
  setPort("flaps", "4: ACTIVE", "9");
  setPort("falls", "1: DOWN", "8");
  fs::remove_all(folder / "vanishes");
  EXPECT_THAT(changesIn(watch),
              testing::ElementsAre("InfiniBand port falls:1 has gone down",
                                   "InfiniBand port flaps:1 has been down 2 times",
                                   "InfiniBand port vanishes:1 has gone down"));
  EXPECT_THAT(changesIn(absent), testing::IsEmpty());
  fs::remove_all(folder);
}

}  // namespace
}  // namespace checked_nccl::test::hardware
