#include "core/protocol/gather.hpp"

#include <gmock/gmock.h>

#include <deque>
#include <numeric>
#include <random>

#include "core/lone_environment.hpp"

namespace checked_nccl::test::gather {
namespace {

using Numbers = std::vector<std::uint64_t>;

/// Members that answer with their ranks. Each hears of a death at a time of its own.
class Members {
 public:
  struct Member final : LoneEnvironment {
    Member(Members& group, Rank rank) : all(group), peers(*this, rank) {}
    void send(Rank to, const Message& message) override {
      all.links_[{peers.self(), to}].push_back(message);
    }

    Members& all;
    Peers peers;
    Gather gather{peers,
                  {},
                  {.members = &all.ranks,
                   .merge =
                       [](Content& into, const Content& more) {
                         append(std::get<Numbers>(into), std::get<Numbers>(more));
                       },
                   .fanOut = 3,
                   .isOut = [this](Rank rank) { return peers.gone(rank); }}};
  };

  explicit Members(std::size_t size) : ranks(size) {
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::for_each(ranks, [&](Rank rank) { members_.emplace_back(*this, rank); });
  }

  Member& at(Rank rank) { return members_[static_cast<std::size_t>(rank)]; }

  /// Delivers the oldest message of some link. A sender learns then that a rank is dead.
  bool deliverOne(std::mt19937_64& random) {
    if (links_.empty()) {
      return false;
    }
    const auto link = std::next(links_.begin(), static_cast<long>(random() % links_.size()));
    const auto [from, to] = link->first;
    const Message message = link->second.front();
    link->second.size() == 1 ? void(links_.erase(link)) : link->second.pop_front();
    if (dead.contains(to)) {
      at(from).peers.noteGone(to, {});
    } else if (const auto* answer = std::get_if<Answer>(&message)) {
      at(to).gather.receive(*answer);
    } else if (const auto* decision = std::get_if<Decision>(&message)) {
      at(to).gather.decide(*decision);
    }
    return true;
  }

  Ranks ranks;
  std::set<Rank> dead;

 private:
  std::deque<Member> members_;
  std::map<std::pair<Rank, Rank>, std::deque<Message>> links_;
};

TEST(Gather, EndsOnEveryLivingMemberAndNeverBeforeAllOfThemHaveAnswered) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Members group(2 + random() % 30);
    const auto any = [&] { return static_cast<Rank>(random() % group.ranks.size()); };
    std::set<Rank> answered;
    const auto living = [&] {
      return where(group.ranks, [&](Rank rank) { return !group.dead.contains(rank); });
    };
    const auto advance = [&](Rank rank) {
      Gather& gather = group.at(rank).gather;
      if (answered.insert(rank).second) {
        gather.answer({}, Numbers{static_cast<std::uint64_t>(rank)});
      }
      if (gather.take()) {
        ASSERT_THAT(living(), testing::IsSubsetOf(answered));
        gather.decide({});
      }
    };
    for (int step = 0; step < 200; ++step) {
      const Rank rank = any();
      if (step % 40 == 0) {
        group.dead.insert(seed % 2 == 0 ? rank : step / 40);  // The first ranks are the tree's top.
      } else if (random() % 3 != 0) {
        group.deliverOne(random);
      } else if (!group.dead.contains(rank)) {
        advance(rank);
      }
    }
    for (const Rank rank : living()) {  // Its connections to the dead break in the end.
      std::ranges::for_each(group.dead,
                            [&](Rank dead) { group.at(rank).peers.noteGone(dead, {}); });
    }
    do {
      std::ranges::for_each(living(), advance);
    } while (group.deliverOne(random));
    for (const Rank rank : living()) {
      ASSERT_TRUE(group.at(rank).gather.isDecided({})) << rank;
    }
  }
}

}  // namespace
}  // namespace checked_nccl::test::gather
