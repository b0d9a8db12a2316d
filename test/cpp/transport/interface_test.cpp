#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/base/text.hpp"
#include "transport/startup/interface_choice.hpp"

namespace checked_nccl::test {
namespace {

constexpr Carriers kGlooAlone{.nccl = false, .gloo = true};
constexpr Carriers kNcclAlone{.nccl = true, .gloo = false};
constexpr Carriers kBothCarriers{.nccl = true, .gloo = true};

class Interfaces : public testing::Test {
 protected:
  InterfaceChoice choice(Carriers carriers, const InterfaceSettings& settings) const {
    return {interfaces, settings, carriers, oneNetwork};
  }
  std::string address(Carriers carriers, const InterfaceSettings& settings = {}) const {
    return choice(carriers, settings).address([&] { return std::vector{ofHostName}; });
  }

  std::vector<Interface> interfaces = {{"lo", "L", true}, {"docker0", "D"}, {"virbr0", "V"},
                                       {"eth0", "E0"},    {"eth1", "E1"},   {"ib0", "I"},
                                       {"eth1", "E1::6"}};
  std::string ofHostName = "E1";
  bool oneNetwork = false;
};

TEST_F(Interfaces, NcclsPatternsAreReadAsNcclReadsThem) {
  for (const auto& [pattern, right] : {std::pair("eth", "E0"),
                                       {"=eth1", "E1"},
                                       {"^docker,virbr,eth", "I"},
                                       {"^=docker0,virbr0,eth0", "E1"},
                                       {"lo", "L"},
                                       {",eth1", "E1"},
                                       {"=eth1:1,", "E1"},
                                       {"e", "I"}}) {
    EXPECT_EQ(address(kNcclAlone, {.ncclPattern = pattern}), right) << pattern;
  }
  EXPECT_EQ(address(kNcclAlone, {.ncclFamily = "AF_INET6"}), "E1::6");
  EXPECT_THAT([&] { address(kNcclAlone, {.ncclPattern = "=eth"}); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("IFNAME==eth")));
}

TEST_F(Interfaces, NcclsDefaultsGoFromInfiniBandDownToVirtualBridges) {
  for (const char* right : {"I", "E0", "E1", "E1::6", "D", "L", "V"}) {
    EXPECT_EQ(address(kNcclAlone), right);
    std::erase_if(interfaces, [&](const Interface& i) { return i.address == right; });
  }
  EXPECT_THROW(address(kNcclAlone), std::runtime_error);
}

TEST_F(Interfaces, GlooAloneGoesByItsOwnNameOrTheHosts) {
  EXPECT_EQ(address(kGlooAlone, {"eth0,eth1", "ib"}), "E0");
  EXPECT_EQ(address(kGlooAlone, {"", "ib"}), "I");
  EXPECT_EQ(address(kGlooAlone), "E1");
  EXPECT_THAT([&] { address(kGlooAlone, {"eth"}); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("IFNAME=eth")));
  ofHostName = "L";
  EXPECT_EQ(address(kGlooAlone), "I");
  oneNetwork = true;
  EXPECT_EQ(address(kGlooAlone), "L");
}

TEST_F(Interfaces, AStaleNameForTheOtherBackendDoesNoHarm) {
  EXPECT_EQ(address(kGlooAlone, {"", "gone"}), "E1");
  EXPECT_EQ(address(kNcclAlone, {"gone"}), "I");
  EXPECT_EQ(address(kNcclAlone, {"docker0"}), "I");
  EXPECT_EQ(address(kBothCarriers, {"gone", "eth1"}), "E1");
  EXPECT_EQ(address(kBothCarriers, {"eth0", "gone"}), "E0");
}

TEST_F(Interfaces, GlooBesideNcclKeepsOnlyAChoiceThatCanWork) {
  const auto overridden = [&](const char* names) {
    return choice(kBothCarriers, {names}).overridesGloo();
  };
  EXPECT_FALSE(overridden("eth0,eth1"));
  EXPECT_TRUE(overridden("") && overridden("lo") && overridden("eth0,gone"));
  EXPECT_FALSE(choice(kGlooAlone, {}).overridesGloo());
  oneNetwork = true;
  EXPECT_FALSE(overridden("") || overridden("lo"));
  EXPECT_TRUE(overridden("gone"));
}

TEST(NcclVariable, ComesFromTheEnvironmentOrElseFromNcclsFile) {
  const std::string path = cat(testing::TempDir(), "/nccl-", randomNumber(), ".conf");
  std::ofstream(path) << "#TEST_A=off\r\n\r\nTEST_AB=other\nTEST_A=a=1\r\nTEST_A=later\nTEST_B=b";
  ::setenv("NCCL_CONF_FILE", path.c_str(), 1);
  EXPECT_EQ(ncclVariable("TEST_A"), "a=1");
  EXPECT_EQ(ncclVariable("TEST_B"), "b");
  EXPECT_EQ(ncclVariable("TEST_C"), "");
  ::setenv("TEST_B", "own", 1);
  EXPECT_EQ(ncclVariable("TEST_B"), "own");
  ::unsetenv("TEST_B");
  ::unsetenv("NCCL_CONF_FILE");
  std::filesystem::remove(path);
}

}  // namespace
}  // namespace checked_nccl::test
