#pragma once

// The two ends of a link: the messages from one rank to another, which arrive once and in order
// however often their connection breaks. Neither knows of sockets.

#include <algorithm>
#include <cstdint>
#include <deque>

namespace checked_nccl {

/// Keeps each packet until it is acknowledged. Packets are numbered from 0.
template <typename Packet>
class Outbox {
 public:
  void push(Packet packet) { packets_.push_back(std::move(packet)); }
  bool allAcknowledged() const { return acknowledged_ == first_ + packets_.size(); }

  /// The first packet that the present connection has not taken, or null.
  const Packet* next() const { return taken_ < packets_.size() ? &packets_[taken_] : nullptr; }
  void noteTaken() {
    ++taken_;
    forget();
  }

  /// The receiver has the packets below `count`. Returns false if so many were never sent.
  bool acknowledge(std::uint64_t count) {
    if (count > first_ + packets_.size()) {
      return false;
    }
    acknowledged_ = std::max(acknowledged_, count);
    forget();
    return true;
  }

  /// Starts over for a new connection, and returns the number of its first packet.
  std::uint64_t rewind() {
    taken_ = 0;
    return first_;
  }

 private:
  /// A connection's packets are numbered by their order, so it cannot leave any out.
  void forget() {
    for (; taken_ != 0 && first_ < acknowledged_; --taken_, ++first_) {
      packets_.pop_front();
    }
  }

  std::deque<Packet> packets_;
  std::uint64_t first_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::size_t taken_ = 0;
};

struct Inbox {
  /// False for a packet that an earlier connection has brought.
  bool admit(std::uint64_t number) {
    const bool next = number == received;
    received += next ? 1 : 0;
    return next;
  }

  std::uint64_t received = 0;
};

}  // namespace checked_nccl
