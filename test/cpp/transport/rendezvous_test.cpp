#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/base/text.hpp"
#include "transport/gathering.hpp"
#include "transport/support.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

constexpr const char* kVersionSetting = "the version of checked_nccl";

/// Runs `before` ahead of each use of a store.
class WatchedStore final : public Store {
 public:
  WatchedStore(Store& inner, std::function<void()> before)
      : inner_(inner), before_(std::move(before)) {}

  void set(const std::string& key, const std::string& value) override {
    before_();
    inner_.set(key, value);
  }
  std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) override {
    before_();
    return inner_.tryGet(keys);
  }
  std::string claim(const std::string& key, const std::string& value) override {
    return inner_.claim(key, value);
  }
  std::int64_t count(const std::string& key) override { return inner_.count(key); }

 private:
  Store& inner_;
  std::function<void()> before_;
};

void expectErrors(const Gathering& gathering, const testing::Matcher<std::string>& expected) {
  for (const auto& rank : gathering.ranks) {
    EXPECT_THAT(rank.error, expected);
  }
}

TEST(Gathering, EveryMemberLearnsEveryHostAndOnlySeveralHostsOpenPorts) {
  for (const auto& [size, perHost] : {std::pair{1, 1}, {2, 1}, {9, 9}, {20, 20}, {20, 19}}) {
    Gathering gathering(size, perHost);
    gathering.meetAll(firstRanks(size));
    expectErrors(gathering, "");
    for (const auto& rank : gathering.ranks) {
      EXPECT_EQ(rank.rendezvous.id, gathering[0].rendezvous.id);
      EXPECT_EQ(rank.rendezvous.newcomers, firstRanks(size));
      EXPECT_EQ(rank.network.contact().port != 0, size > perHost);
      EXPECT_EQ(rank.network.hostOf(size - 1), (size - 1) / perHost);
      EXPECT_EQ(rank.alarms, 0);
    }
  }
}

TEST(Gathering, NoRanksShareOfTheStoreGrowsWithTheJob) {
  const auto mostBytes = [](Rank size) {
    Gathering gathering(size, 8);
    gathering.meetAll(firstRanks(size));
    expectErrors(gathering, "");
    return gathering.store.mostBytes();
  };
  // From 17 ranks on, some rank has a parent and all its children.
  EXPECT_LT(mostBytes(100), mostBytes(17) * 3 / 2);
}

TEST(Gathering, WhenAnyMemberReturnsAllKnowItsContact) {
  Gathering gathering(20, 4);
  gathering.run(firstRanks(20), [&](auto& request, Network* network) {
    Rendezvous rendezvous = meet(gathering.store, request, network);
    for (const auto& other : gathering.ranks) {
      other.network.hostOf(request.self);
    }
    network->send(19, Connect{});
    return rendezvous;
  });
  expectErrors(gathering, "");
  EXPECT_TRUE(eventually([&] { return gathering[19].messages == 20; }));
}

TEST(Gathering, TheFirstMemberMayEndAtOnceAndTakeTheStoreAlong) {
  for (const bool checking : {true, false}) {
    Gathering gathering(20, 4);
    std::atomic<bool> ended = false;
    gathering.run(firstRanks(20), [&](auto& request, Network* network) {
      WatchedStore store(gathering.store, [&] {
        std::this_thread::sleep_for(request.self == 19 ? 5ms : 0ms);
        EXPECT_FALSE(ended);
      });
      Rendezvous rendezvous = meet(store, request, checking ? network : nullptr);
      if (request.self == 0) {
        ended = true;
        network->stop();
      }
      return rendezvous;
    });
    expectErrors(gathering, "");
  }
}

TEST(Gathering, AJobMeetsAgainWithOtherMembersOverOldKeys) {
  Gathering gathering(14, 4);
  gathering.meetAll(firstRanks(12));
  const std::uint64_t oldId = gathering[0].rendezvous.id;
  // The first member comes last, so the others find the old rendezvous, with every key in place.
  std::atomic<int> polls = 0;
  gathering.run(firstRanks(14), [&](auto& request, Network* network) {
    request.checkInterrupt = [&] { ++polls; };
    EXPECT_TRUE(request.self != 0 || eventually([&] { return polls > 200; }));
    return meet(gathering.store, request, network);
  });
  expectErrors(gathering, "");
  EXPECT_NE(gathering[0].rendezvous.id, oldId);
  EXPECT_EQ(gathering[11].rendezvous.id, gathering[0].rendezvous.id);
  EXPECT_EQ(gathering[11].rendezvous.newcomers, (Ranks{12, 13}));
  EXPECT_EQ(gathering[13].rendezvous.newcomers, firstRanks(14));
  gathering.meetAll({13, 2, 7});
  expectErrors(gathering, "");
  EXPECT_EQ(gathering[2].rendezvous.newcomers, Ranks{});
}

TEST(Gathering, AllAreToldWhoHasAnotherSetting) {
  for (const Rank odd : {0, 1, 19}) {
    Gathering gathering(20, 4);
    gathering.run(firstRanks(20), [&](auto& request, Network* network) {
      request.shared["CHECKED_NCCL"] = request.self == odd ? "0" : "1";
      return meet(gathering.store, request, request.self == odd ? nullptr : network);
    });
    expectErrors(gathering, HasSubstr(cat("disagree on CHECKED_NCCL: 0 on rank ", odd, "; 1 on")));
  }
}

/// All that a build of any age does when it meets another build. Returns the members' entries.
nlohmann::json meetAsAnotherBuild(Store& store, const RendezvousRequest& request) {
  const auto await = [&](const std::string& key) {
    EXPECT_TRUE(eventually([&] { return store.tryGet({key}).has_value(); }));
    return store.tryGet({key}).value().front();
  };
  const nlohmann::json entry = {77, {{"settings", {{kVersionSetting, "protocol 1"}, {"A", "b"}}}}};
  if (request.self != 0) {
    const std::string prefix = "checked_nccl/" + await("checked_nccl/meeting");
    store.set(cat(prefix, "/1/", request.self), entry.dump());
    nlohmann::json entries = nlohmann::json::parse(await(prefix + "/1/table"));
    store.set(cat(prefix, "/2/", request.self), "null");
    return entries;
  }
  store.set("checked_nccl/meeting", "77");
  nlohmann::json entries = nlohmann::json::array({entry});
  for (std::size_t rank = 1; rank < request.members.size(); ++rank) {
    entries.push_back(nlohmann::json::parse(await(cat("checked_nccl/77/1/", rank))));
  }
  store.set("checked_nccl/77/1/table", entries.dump());
  for (std::size_t rank = 1; rank < request.members.size(); ++rank) {
    await(cat("checked_nccl/77/2/", rank));
  }
  return entries;
}

TEST(Gathering, AllAreToldWhoHasAnotherBuild) {
  for (const Rank odd : {0, 1, 19}) {
    Gathering gathering(20, 4);
    gathering.run(firstRanks(20), [&](auto& request, Network* network) {
      if (request.self != odd) {
        return meet(gathering.store, request, network);
      }
      EXPECT_EQ(meetAsAnotherBuild(gathering.store, request).size(), 20);
      return Rendezvous{};
    });
    for (Rank rank = 0; rank < 20; ++rank) {
      if (rank != odd) {
        EXPECT_THAT(gathering[rank].error,
                    testing::ContainsRegex(cat("disagree on ", kVersionSetting,
                                               ": build [0-9a-f]{12} on ranks [-,0-9]+; ",
                                               "protocol 1 on rank ", odd, "\\.")));
      }
    }
  }
}

TEST(Gathering, TheFirstMemberSaysWhoIsAbsent) {
  Gathering gathering(20, 4);
  std::atomic<int> waiting = 0;
  gathering.run(firstRanks(20), [&](auto& request, Network* network) {
    if (request.self == 1 || request.self == 18) {
      return Rendezvous{};
    }
    // A member that polls after it has found the rendezvous has written its entry.
    int stage = 0;
    request.checkInterrupt = [&] {
      if (request.self == 0) {
        EXPECT_TRUE(eventually([&] { return waiting == 17; }));
        request.timeout = {};
      } else if (waiting == -1) {
        throw std::runtime_error("interrupted");
      } else if (stage < 2 && gathering.store.tryGet({"checked_nccl/meeting"})) {
        waiting += ++stage == 2 ? 1 : 0;
      }
    };
    try {
      return meet(gathering.store, request, network);
    } catch (const std::exception&) {
      waiting = -1;
      throw;
    }
  });
  EXPECT_THAT(gathering[0].error, HasSubstr("for ranks 1,18 to make this group"));
  EXPECT_EQ(gathering[19].error, "interrupted");
}

TEST(Gathering, SocketsThatCannotConnectEndInAnErrorAtTheTimeout) {
  if (!inOwnNetwork([] {
        Gathering gathering(2, 1, kForever);
        gathering.run({0, 1}, [&](auto& request, Network* network) {
          // Each rank listens on a loopback that the other cannot reach.
          EXPECT_TRUE(request.self == 0 || (::unshare(CLONE_NEWNET) == 0 && setLoopback(true)));
          request.interfaces.glooNames = "lo";
          // The time runs out once the first member has published its contact.
          request.checkInterrupt = [&] {
            const auto id = gathering.store.tryGet({"checked_nccl/meeting"});
            if (id && gathering.store.tryGet({cat("checked_nccl/", id->front(), "/contact/0")})) {
              request.timeout = {};
            }
          };
          return meet(gathering.store, request, network);
        });
        EXPECT_THAT(gathering[0].error, HasSubstr("for rank 1 on the checker's own sockets"));
        EXPECT_THAT(gathering[1].error, HasSubstr("for rank 0 on the checker's own sockets"));
      })) {
    GTEST_SKIP() << "needs a network namespace";
  }
}

}  // namespace
}  // namespace checked_nccl::test
