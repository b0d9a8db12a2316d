#pragma once

#include "core/matching/board.hpp"
#include "core/protocol/environment.hpp"

namespace checked_nccl::test {

/// For a part of the protocol that is tested by itself: each rank has a host, and nothing gets out.
class LoneEnvironment : public Environment, public FindingSink {
 public:
  void send(Rank /*to*/, const Message& /*message*/) override {}
  void wake(Rank /*rank*/) override {}
  std::shared_ptr<void> shareBoard(Id /*lane*/, std::size_t bytes,
                                   const Ranks& /*others*/) override {
    const auto rows = std::make_shared<std::vector<Board::Line>>(bytes / sizeof(Board::Line));
    return {rows, rows->data()};
  }
  std::uint64_t hostOf(Rank rank) override { return static_cast<std::uint64_t>(rank); }
  bool reachable(Rank /*rank*/) override { return true; }
  void notify(Event /*event*/) override {}
  ReportPtr publish(Finding /*finding*/) override { return nullptr; }
  std::optional<ThreadSample> sampleThreads() override { return {}; }
  void complete(Status& /*status*/) override {}
  ReportPtr announce(Finding /*finding*/) override { return nullptr; }
};

}  // namespace checked_nccl::test
