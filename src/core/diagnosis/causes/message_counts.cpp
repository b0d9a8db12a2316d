// The two ends of a stream of messages, such as a pipeline's stages, that disagree on its length.

#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {

bool blameMessageCounts(const StuckCall& stuck, Finding& finding) {
  constexpr std::size_t kMostNotes = 2;
  const Snapshot& snapshot = stuck.snapshot;
  if (finding.kind != Kind::Deadlock && finding.kind != Kind::Skipped) {
    return false;
  }
  std::size_t noted = 0;
  std::size_t senders = 0;
  for (const Row& row : finding.rows) {
    if (!row.call || !isP2p(row.call->op) || noted == kMostNotes) {
      continue;
    }
    const Rank rank = row.ranks.front();
    const Rank peer = row.call->peer;
    const std::vector<Wait>& waits = snapshot.status(rank)->waits;
    const auto wait = std::ranges::find(waits, row.call, &Wait::call);
    const Id lane = wait != waits.end() ? wait->callId.lane : stuck.lane.id;
    if (snapshot.lane(rank, lane) == nullptr || snapshot.lane(peer, lane) == nullptr) {
      continue;
    }
    const bool sends = row.call->op == Op::Send;
    const Exchange own = snapshot.lane(rank, lane)->exchangeWith(peer);
    const Exchange other = snapshot.lane(peer, lane)->exchangeWith(rank);
    const std::uint64_t made = sends ? own.sends : own.recvs;
    const std::uint64_t met = sends ? other.recvs : other.sends;
    // A first message that finds no partner says nothing about counts.
    if (met != 0 && made > met) {
      finding.note("message_counts"_code, "rank ", rank, " has made ",
                   counted(made, sends ? "send" : "recv"), sends ? " to rank " : " from rank ",
                   peer, ", which has made ", counted(met, sends ? "recv" : "send"),
                   sends ? " from it" : " to it");
      ++noted;
      senders += sends ? 1 : 0;
    }
  }
  const auto inPipeline = [](const Call& call) {
    return isP2p(call.op) && call.site->origin.feature == Feature::Pipeline;
  };
  if (anyCall(finding, inPipeline)) {
    finding.help(
        "same_schedule"_code,
        "Every stage of a pipeline must run the same schedule, with the same n_microbatches, "
        "and take the same number of steps.");
  } else if (noted != 0 &&
             senders < 2) {  // Two that have sent before may just both be sending first.
    finding.help("same_message_count"_code,
                 "Both ends must agree on how many messages pass between them, and in which order. "
                 "Compare their loops' bounds, such as the number of micro-batches.");
  }
  return !finding.helps.empty();
}

}  // namespace checked_nccl
