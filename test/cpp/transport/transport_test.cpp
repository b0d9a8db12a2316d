#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include <atomic>
#include <boost/scope/unique_fd.hpp>
#include <condition_variable>
#include <filesystem>
#include <mutex>

#include "core/protocol/wire.hpp"
#include "transport/link/network.hpp"
#include "transport/support.hpp"

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using boost::scope::unique_fd;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// A Network that keeps what it hears.
class Listener {
 public:
  Listener(Rank rank, std::uint64_t host, Time tick = 2ms)
      : network(rank, host, tick,
                {.message =
                     [this](Rank, const Message& message) {
                       hear(std::get<StatusQuery>(std::get<Question>(message).about));
                     },
                 .board =
                     [this](Id, const std::shared_ptr<void>& memory, std::size_t) {
                       note("board");
                       *static_cast<char*>(memory.get()) = 'x';
                       note("written");
                     },
                 .gone = [this](Rank, bool hostLost) { note(hostLost ? "host lost" : "gone"); },
                 .woken = [this] { note("woken"); },
                 .tick = [this] { ++ticks_; },
                 .lost = [this](const std::string& text) { note("lost: " + text); }}) {
    network.listenOnTcp("127.0.0.1");
  }

  void say(Rank to, const std::string& text) {
    network.send(to, Question{.about = StatusQuery{.creation = text}});
  }

  std::vector<std::string> await(std::size_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, 30s, [&] { return heard_.size() >= count; });
    return heard_;
  }

  /// What has been heard once the monitor has had the ticks to give up on anything.
  std::vector<std::string> settled() {
    const int enough = ticks_ + 100;
    EXPECT_TRUE(eventually([&] { return ticks_ >= enough; }));
    return await(0);
  }

  /// The message "pause" stops the monitor until this call.
  void resume() { resumed_ = true; }

 private:
  void hear(const StatusQuery& query) {
    if (query.creation == "throw") {
      throw std::runtime_error("a handler's bug");
    }
    note(query.creation);
    if (query.creation == "pause") {
      eventually([&] { return resumed_.load(); });
    }
  }

  void note(std::string what) {
    const std::scoped_lock lock(mutex_);
    heard_.push_back(std::move(what));
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> heard_;
  std::atomic<int> ticks_ = 0;
  std::atomic<bool> resumed_ = false;

 public:
  Network network;
};

/// Rank 0, which knows how to reach rank 1.
struct Pair {
  explicit Pair(std::uint64_t secondHost = 0) : b(1, secondHost) {
    a.network.add(1, b.network.contact());
    b.network.add(0, a.network.contact());
  }

  Listener a{0, 0};
  Listener b;
};

class Link : public testing::TestWithParam<std::uint64_t>, protected Pair {
 protected:
  Link() : Pair(GetParam()) {}
};
INSTANTIATE_TEST_SUITE_P(UnixAndTcp, Link, testing::Values(0, 1));

TEST_P(Link, CarriesMessagesInOrderAndThenTheNewsOfItsEnd) {
  std::vector<std::string> sent = {"first", std::string(5'000'000, 'x'), "", "last"};
  for (const std::string& message : sent) {
    a.say(1, message);
  }
  EXPECT_TRUE(b.await(4) == sent);
  a.network.stop();
  EXPECT_EQ(b.await(5).back(), "gone");
}

TEST_P(Link, HearsNothingFromAPeerWithTheWrongToken) {
  Contact contact = b.network.contact();
  ++contact.token[1];
  a.network.add(2, contact);
  a.say(2, "forged");
  EXPECT_THAT(a.await(1), ElementsAre("gone"));
  EXPECT_THAT(b.settled(), IsEmpty());
}

TEST_P(Link, RanksThatAreMetAgainUnderNewContactsHaveLostNothing) {
  a.say(1, "first");
  b.await(1);
  Listener newA(0, 0);
  newA.network.add(1, b.network.contact());
  newA.say(1, "second");
  EXPECT_THAT(b.await(2), ElementsAre("first", "second"));
  Listener newB(1, GetParam());
  EXPECT_TRUE(a.network.add(1, newB.network.contact()));
  a.say(1, "third");
  EXPECT_THAT(newB.await(1), ElementsAre("third"));
}

TEST(Network, SharesABoardAndWakesOnOneHost) {
  auto [a, b] = Pair();
  const std::shared_ptr<void> board = a.network.shareBoard(7, 4096, {1});
  ASSERT_EQ(b.await(2).size(), 2);
  EXPECT_EQ(*static_cast<char*>(board.get()), 'x');
  a.network.wake(1);
  EXPECT_EQ(b.await(3).back(), "woken");
}

TEST(Loss, IsNotReportedForAPeerThatIsGone) {
  auto [a, b] = Pair();
  b.network.stop();
  a.network.shareBoard(7, 4096, {1});
  a.say(1, "too late");
  a.await(1);
  a.say(1, "later still");
  EXPECT_THAT(a.settled(), ElementsAre("gone"));
}

TEST(Loss, OfAMessageToAnUnknownRank) {
  Listener a(0, 0);
  a.say(5, "hello");
  EXPECT_THAT(a.await(1), ElementsAre("lost: a message to rank 5 was not sent, since the rank's "
                                      "address is not known"));
}

TEST(Loss, OfAMessageTooLargeToSend) {
  auto [a, b] = Pair();
  a.say(1, std::string(kLargestPacket, 'x'));
  a.say(1, "next");
  EXPECT_THAT(a.await(1), ElementsAre(HasSubstr("to rank 1 was not sent, since it is over")));
  EXPECT_THAT(b.await(1), ElementsAre("next"));
}

TEST(Loss, OfAMessageWhoseHandlerThrows) {
  auto [a, b] = Pair();
  a.say(1, "throw");
  a.say(1, "next");
  EXPECT_THAT(b.await(2), ElementsAre(HasSubstr("a handler's bug"), "next"));
}

/// Connects as rank 3, with the right token, and writes `bytes`.
unique_fd writeTo(const Contact& contact, const std::string& bytes) {
  unique_fd socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address{AF_INET, htons(contact.port), {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            0);
  const Hello hello{contact.token, 3};
  const std::string all = std::string(reinterpret_cast<const char*>(&hello), sizeof hello) + bytes;
  EXPECT_EQ(::write(socket.get(), all.data(), all.size()), all.size());
  return socket;
}

TEST(Loss, OfAMessageThatDoesNotDecode) {
  Listener b(1, 0);
  const unique_fd socket =
      writeTo(b.network.contact(),
              packet("\x7f?") + packet(encode(Question{.about = StatusQuery{.creation = "next"}})));
  EXPECT_THAT(b.await(2), ElementsAre("lost: a message from rank 3 could not be decoded", "next"));
}

TEST(Loss, OfAMessageTooLargeToReceiveIsNoDeathToItsSender) {
  Listener b(1, 0);
  const unique_fd socket = writeTo(b.network.contact(), "\xff\xff\xff\x7f");
  EXPECT_THAT(b.await(1), ElementsAre(HasSubstr("from rank 3 was not read, since it is over")));
  EXPECT_EQ(::send(socket.get(), "more", 4, MSG_NOSIGNAL), 4);
  EXPECT_EQ(b.settled().size(), 1);
  std::uint64_t count = 1;
  EXPECT_EQ(::recv(socket.get(), &count, sizeof count, MSG_DONTWAIT), sizeof count);
  EXPECT_EQ(count, 0);
  EXPECT_TRUE(::recv(socket.get(), &count, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
}

/// Brings this process to its limit of open files, but for `spare` of them.
class FileShortage {
 public:
  explicit FileShortage(std::size_t spare) {
    ::getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit low{256, before_.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
    while (unique_fd taken{::dup(STDERR_FILENO)}) {
      taken_.push_back(std::move(taken));
    }
    taken_.resize(taken_.size() - spare);
  }
  ~FileShortage() { ::setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
  std::vector<unique_fd> taken_;
};

class OutOfFiles : public testing::Test, protected Pair {
 protected:
  void SetUp() override {
#ifdef __has_feature
#if __has_feature(undefined_behavior_sanitizer)
    GTEST_SKIP() << "UBSan opens a pipe to check a virtual call";
#endif
#endif
  }

  void shareWhileTheReceiverIsPaused() {
    a.say(1, "pause");
    b.await(1);
    a.network.shareBoard(7, 4096, {1});
  }
};

TEST_F(OutOfFiles, IsNoErrorWhileNoneIsNeeded) {
  const FileShortage shortage(2);  // One for each end of the connection.
  a.say(1, "hello");
  b.await(1);
  EXPECT_THAT(b.settled(), ElementsAre("hello"));
}

TEST_F(OutOfFiles, ABoardCannotBeMade) {
  const FileShortage shortage(0);
  EXPECT_NE(a.network.shareBoard(7, 4096, {1}), nullptr);
  EXPECT_THAT(a.await(1),
              ElementsAre("lost: a group's shared memory could not be made (Too many open files)"));
}

TEST_F(OutOfFiles, ABoardCannotBeSent) {
  const FileShortage shortage(1);
  a.network.shareBoard(7, 4096, {1});
  EXPECT_THAT(a.await(1), ElementsAre(HasSubstr("be sent to rank 1 (Too many open files)")));
}

TEST_F(OutOfFiles, ABoardCannotBeReceived) {
  shareWhileTheReceiverIsPaused();
  const FileShortage shortage(1);
  b.resume();
  EXPECT_THAT(b.await(2), ElementsAre("pause", HasSubstr("from rank 0 could not be received")));
}

TEST_F(OutOfFiles, AConnectionCannotBeAcceptedUntilThereAreSome) {
  shareWhileTheReceiverIsPaused();
  {
    const FileShortage shortage(0);
    b.resume();
    EXPECT_THAT(b.await(2), ElementsAre("pause", HasSubstr("be accepted (Too many open files)")));
  }
  EXPECT_EQ(b.await(4).back(), "written");
}

TEST_F(OutOfFiles, AConnectionCannotBeOpenedUntilThereAreSome) {
  {
    const FileShortage shortage(0);
    a.say(1, "hello");
    EXPECT_THAT(a.await(1), ElementsAre(HasSubstr("rank 1 could not be opened (Too many open")));
  }
  EXPECT_THAT(b.await(1), ElementsAre("hello"));
}

/// This process's socket that is connected to `port`, or -1.
int socketTo(std::uint16_t port) {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    sockaddr_in address{};
    socklen_t size = sizeof address;
    if (::getpeername(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
        address.sin_family == AF_INET && ntohs(address.sin_port) == port) {
      return socket;
    }
  }
  return -1;
}

/// Takes the network down, sends `doomed`, waits until TCP gives up, and brings the network back.
void breakConnection(Pair& pair, const std::vector<std::string>& doomed) {
  const std::uint16_t port = pair.b.network.contact().port;
  ASSERT_TRUE(eventually([&] { return pair.a.network.reachable(1); }));
  const int socket = socketTo(port);
  const int one = 1;
  const int milliseconds = 500;
  ::setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &one, sizeof one);
  ::setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &one, sizeof one);
  ::setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
  ASSERT_TRUE(setLoopback(false));
  for (const std::string& text : doomed) {
    pair.a.say(1, text);
  }
  ASSERT_TRUE(eventually([&] { return socketTo(port) < 0; }));
  pair.a.say(1, "after");
  ASSERT_TRUE(setLoopback(true));
}

TEST(BrokenConnection, SendsAgainWhatWasInFlight) {
  if (!inOwnNetwork([] {
        Pair pair(1);
        pair.a.say(1, "before");
        pair.b.await(1);
        breakConnection(pair, {"one", "two"});
        EXPECT_THAT(pair.b.await(4), ElementsAre("before", "one", "two", "after"));
        EXPECT_THAT(pair.a.await(0), IsEmpty());
      })) {
    GTEST_SKIP() << "needs a network namespace";
  }
}

TEST(BrokenConnection, IsNoErrorIfAllArrivedEvenUnread) {
  if (!inOwnNetwork([] {
        Pair pair(1);
        pair.a.say(1, "pause");
        pair.b.await(1);
        pair.a.say(1, "unread");
        breakConnection(pair, {});
        ASSERT_TRUE(eventually([&] { return pair.a.network.reachable(1); }));
        pair.b.resume();
        pair.b.await(3);
        EXPECT_THAT(pair.b.settled(), ElementsAre("pause", "unread", "after"));
        EXPECT_THAT(pair.a.await(0), IsEmpty());
      })) {
    GTEST_SKIP() << "needs a network namespace";
  }
}

TEST(BrokenConnection, IsNoDeathAndLosesOrRepeatsNothingWhereverItBreaks) {
  Pair pair(1);
  std::vector<std::string> sent;
  int resets = 0;
  for (int i = 0; i < 3000; ++i) {
    pair.a.say(1, sent.emplace_back(cat(i, std::string(i % 47 == 0 ? 300'000 : 0, 'x'))));
    if (i % 29 == 0) {
      resets += ::shutdown(socketTo(pair.b.network.contact().port), SHUT_RDWR) == 0 ? 1 : 0;
      std::this_thread::sleep_for(5ms);
    }
  }
  EXPECT_GT(resets, 0);
  pair.b.await(sent.size());
  EXPECT_TRUE(eventually([&] { return pair.a.network.flushed(); }));
  EXPECT_TRUE(pair.b.settled() == sent);
  EXPECT_THAT(pair.a.await(0), IsEmpty());
}

TEST(BrokenConnection, ShowsADeathWithoutATickAlthoughTheListenerGoesLast) {
  Listener survivor(0, 0, 1h);
  unique_fd listener(::socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const timeval limit{.tv_sec = 30};
  ::setsockopt(listener.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  ASSERT_EQ(::bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(::listen(listener.get(), 1), 0);
  ::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size);
  survivor.network.add(1, {.host = 1, .address = "127.0.0.1", .port = ntohs(address.sin_port)});
  survivor.network.watch(1);
  ::close(::accept(listener.get(), nullptr, nullptr));
  unique_fd second(::accept(listener.get(), nullptr, nullptr));
  ASSERT_TRUE(second);
  listener.reset();
  second.reset();
  EXPECT_THAT(survivor.await(1), ElementsAre("gone"));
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
