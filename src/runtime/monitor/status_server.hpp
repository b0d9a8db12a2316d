#pragma once

#include <unordered_set>

#include "core/node.hpp"
#include "os/os.hpp"
#include "os/threads.hpp"
#include "transport/link/network.hpp"

namespace checked_nccl {

/// Answers `checked-nccl status`. All who ask at one time share a job status gather, and a worker
/// renders and writes it. Guarded by the job's lock.
class StatusServer {
 public:
  StatusServer(Node& node, Network& network) : node_(node), network_(network) {}

  void admit(const Network::Visitor& visitor, Time now) {
    constexpr std::size_t kMostVisitors = 16;  // Each holds one of the job's descriptors.
    if (visitors_.size() < kMostVisitors) {
      visitors_.push_back(visitor);
    }
    node_.jobStatusGather().begin(now);
  }

  void close() { visitors_.clear(); }

  /// Answers them if the job status gather has ended.
  void serve(std::uint64_t job, bool enforced) {
    std::optional<JobStatus> jobStatus =
        visitors_.empty() ? std::nullopt : node_.jobStatusGather().take();
    if (!jobStatus) {
      return;
    }
    std::unordered_set<std::uint64_t> hosts;
    for (const Rank rank : node_.peers().known()) {
      if (std::optional<Process> process = network_.processOf(rank)) {
        jobStatus->processes.push_back(std::move(*process));
        hosts.insert(network_.hostOf(rank));
      }
    }
    jobStatus->job = job;
    jobStatus->enforced = enforced;
    jobStatus->hosts = hosts.size();
    jobStatus->sinceEpoch = sinceEpoch();
    Threads::run(Task::Output, [seen = std::move(*jobStatus),
                                visitors = std::exchange(visitors_, {})] {
      std::string answer;
      try {
        answer = renderOverview(seen);
      } catch (const std::exception&) {  // A question must not be the end of the job.
        answer = R"({"error":"the checker failed as it put the answers together"})";
      }
      std::ranges::for_each(visitors, [&](const Network::Visitor& visitor) { visitor(answer); });
    });
  }

 private:
  Node& node_;
  Network& network_;
  std::vector<Network::Visitor> visitors_;
};

}  // namespace checked_nccl
