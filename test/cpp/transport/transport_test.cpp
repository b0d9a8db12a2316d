#include <gmock/gmock.h>

#include <condition_variable>
#include <mutex>

#include "transport/host.hpp"
#include "transport/network.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;

/// A Network that keeps what it hears.
class Listener {
 public:
  Listener(Rank rank, std::uint64_t host)
      : network(
            rank, host, 10ms,
            {.message = [this](Rank,
                               const Message& message) { note(std::get<Query>(message).creation); },
             .board =
                 [this](Id, const std::shared_ptr<void>& memory, std::size_t) {
                   note("board");
                   *static_cast<char*>(memory.get()) = 'x';
                   note("written");
                 },
             .gone = [this](Rank) { note("gone"); },
             .woken = [this] { note("bell"); },
             .tick = [] {}}) {
    network.listenOnTcp("127.0.0.1");
  }

  std::vector<std::string> await(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, 30s, [&] { return heard_.size() >= count; });
    return heard_;
  }

 private:
  void note(std::string what) {
    const std::scoped_lock lock(mutex_);
    heard_.push_back(std::move(what));
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> heard_;

 public:
  Network network;
};

class Link : public testing::TestWithParam<std::uint64_t> {
 protected:
  Listener a{0, 0};
  Listener b{1, GetParam()};
};
INSTANTIATE_TEST_SUITE_P(UnixAndTcp, Link, testing::Values(0, 1));

TEST_P(Link, CarriesMessagesInOrderAndThenTheNewsOfItsEnd) {
  a.network.add(1, b.network.contact());
  std::vector<std::string> sent = {"first", std::string(5'000'000, 'x'), "", "last"};
  for (const std::string& message : sent) {
    a.network.send(1, Query{.creation = message});
  }
  EXPECT_TRUE(b.await(4) == sent);
  a.network.stop();
  EXPECT_EQ(b.await(5).back(), "gone");
}

TEST_P(Link, HearsNothingFromAPeerWithTheWrongToken) {
  Contact contact = b.network.contact();
  ++contact.token[1];
  a.network.add(1, contact);
  a.network.send(1, Query{.creation = "forged"});
  EXPECT_THAT(a.await(1), testing::ElementsAre("gone"));
  EXPECT_THAT(b.await(0), testing::IsEmpty());
}

TEST(Network, SharesABoardAndRingsOnOneHost) {
  Listener a(0, 0);
  Listener b(1, 0);
  a.network.add(1, b.network.contact());
  const std::shared_ptr<void> board = a.network.shareBoard(7, 4096, {1});
  ASSERT_EQ(b.await(2).size(), 2);
  EXPECT_EQ(*static_cast<char*>(board.get()), 'x');
  a.network.wake(1);
  EXPECT_EQ(b.await(3).back(), "bell");
}

TEST(Packets, AnOversizedOneEndsTheStream) {
  PacketReader reader;
  reader.feed(packet("ok") + "\xff\xff\xff\x7f" + packet("after"));
  EXPECT_EQ(reader.next(), "ok");
  EXPECT_EQ(reader.next(), std::nullopt);
  EXPECT_TRUE(reader.broken());
}

}  // namespace
}  // namespace checked_nccl::test
