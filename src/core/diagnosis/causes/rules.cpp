// Rules of NCCL that a program can break without looking wrong.

#include <algorithm>

#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {
namespace {

/// Whether the peer has an unpaired send or recv that would be the other end of `call`, which
/// `caller` made, if only both or neither were in a batch.
bool missesByBatching(const StuckCall& stuck, Rank caller, const Call& call) {
  const LaneStatus* lane = stuck.snapshot.lane(call.peer, stuck.lane.id);
  const LaneStatus* own = stuck.snapshot.lane(caller, stuck.lane.id);
  const auto misses = [&](const OpenP2p& open) {
    return open.from == call.peer && open.call->peer == caller && open.call->op != call.op &&
           (open.call->tag == kBatchTag) != (call.tag == kBatchTag);
  };
  return (lane != nullptr && std::ranges::any_of(lane->open, misses)) ||
         (own != nullptr && std::ranges::any_of(own->open, misses));
}

/// Gloo's split is call 0 of the child, and has no device.
bool splits(const Row& row) {
  return row.call && info(row.call->op).family == Op::SplitGroup && !row.call->device.empty();
}

bool endsEarlyUnchecked(const Row& row) {
  if (!row.call || row.call->onGpu || isP2p(row.call->op)) {
    return false;
  }
  const Call& call = *row.call;
  const auto empty = [](const TensorSpec& tensor) { return tensor.numel() == 0; };
  return !info(call.op).peer.empty() ||
         (!call.tensors.empty() && std::ranges::all_of(call.tensors, empty));
}

}  // namespace

bool blameNcclRules(const StuckCall& stuck, Finding& finding) {
  for (const Row& row : finding.rows) {
    if (row.call && isP2p(row.call->op) && missesByBatching(stuck, row.ranks.front(), *row.call)) {
      const bool batched = row.call->tag == kBatchTag;
      finding.note("batch_at_one_end"_code, "rank ", batched ? row.ranks.front() : row.call->peer,
                   " made its end of a message in a batch and rank ",
                   batched ? row.call->peer : row.ranks.front(),
                   " did not, but this NCCL backend carries batches on another communicator");
      finding.help("batch_both_ends"_code,
                   "Use batch_isend_irecv at both ends of a message, or at neither.");
      return true;
    }
  }
  const auto split = std::ranges::find_if(finding.rows, splits);
  if (split != finding.rows.end() && !std::ranges::all_of(finding.rows, splits)) {
    finding.note("split_needs_parent"_code, info(split->call->op).name,
                 " splits NCCL's communicator here, which takes every rank of the "
                 "parent group, also those that are not in the new one");
  }
  return false;
}

// Where the checker makes a call wait, and the plain backend might not.

bool blameOwnRules(const StuckCall& /*evidence*/, Finding& finding) {
  const auto row = std::ranges::find_if(finding.rows, endsEarlyUnchecked);
  if (finding.kind != Kind::Deadlock || row == finding.rows.end()) {
    return false;
  }
  const std::string_view op = info(row->call->op).name;
  finding.note("held_for_all"_code, "plain Gloo may let some ranks finish this ", op,
               " before the others have made it. The checker holds it until all "
               "have, since only then is it known that their calls agree");
  finding.help(
      "wait_later"_code,
      "Make the blocking calls in the same order on every rank, or pass async_op=True to the ", op,
      " and wait for it after the other call.");
  return true;
}

}  // namespace checked_nccl
