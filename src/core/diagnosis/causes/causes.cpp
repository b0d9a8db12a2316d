#include "core/diagnosis/causes/causes.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/diagnosis/diagnosis.hpp"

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

bool onOtherThreads(const Call& a, const Call& b) {
  return a.thread && b.thread && a.thread != b.thread;
}
bool offMainThread(const Call& call) { return !call.thread.value_or("").empty(); }

}  // namespace

/// Two threads that use one group make their calls in an order that is up to timing.
bool blameThreads(const StuckCall& stuck, Finding& finding) {
  if (!info(finding.kind).outOfStep || stuck.pending.callId.p2p) {
    return false;
  }
  const std::vector<Row> rows = stuck.rows(stuck.seq());
  for (const Row& row : rows) {
    const Call& call = *row.call;
    const auto rival = [&](const Row& other) {
      // A pool may run one line on any of its threads.
      return onOtherThreads(call, *other.call) &&
             (call.op != other.call->op || call.site->path != other.call->site->path);
    };
    if (!offMainThread(call) || std::ranges::none_of(rows, rival)) {
      continue;
    }
    const auto saves = [](const Row& any) {
      return any.call->site->origin.feature == Feature::AsyncSave;
    };
    if (saves(row) && !std::ranges::all_of(rows, saves)) {
      finding.help("group_for_async_save"_code,
                   "async_save communicates on a thread of its own, whose calls mix with the main "
                   "thread's in group \"",
                   stuck.lane.name,
                   "\". Call it on every rank, with a group for the checkpoint alone: "
                   "process_group=dist.new_group(backend=\"gloo\"), made once.");
      return true;
    }
    // Ranks may name their threads differently, so that alone does not show that there are two.
    const auto usesTwo = [&](const Row& any) {
      const LaneStatus* lane = stuck.snapshot.lane(any.ranks.front(), stuck.lane.id);
      return std::ranges::any_of(
          lane->calls, [&](const Numbered& past) { return onOtherThreads(*past.call, *any.call); });
    };
    const auto onMain = [&](const Row& other) {
      return rival(other) && !offMainThread(*other.call);
    };
    if (std::ranges::any_of(rows, usesTwo) ||
        (stuck.seq() == 1 && std::ranges::any_of(rows, onMain))) {
      finding.help(
          "group_for_thread"_code, "Thread \"", *call.thread, "\" shares group \"", stuck.lane.name,
          "\" with another thread, so the order of their calls is up to timing. Give each thread a "
          "group of its own, from dist.new_group().");
      return true;
    }
  }
  return false;
}

/// The two ends of a stream of messages, such as a pipeline's stages, that disagree on its length.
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
    std::vector<Wait> waits = snapshot.status(rank)->waits;
    append(waits, snapshot.status(rank)->queue);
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

/// Rules of NCCL that a program can break without looking wrong.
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

/// Where the checker makes a call wait, and the plain backend might not.
bool blameOwnRules(const StuckCall& /*stuck*/, Finding& finding) {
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

void addCause(const StuckCall& stuck, Finding& finding) {
  // Those with the strongest evidence come first. One cause is enough, and it replaces the general
  // advice, unless that is about something which the ranks' being out of step cannot explain.
  constexpr std::array kCauses = {blameNcclRules,   blameThreads, blameTraining,      blameFeature,
                                  blameRoutine,     blameGroups,  blameMessageCounts, blameOddCall,
                                  blameFewerPasses, blameBranch,  blameOwnRules};
  noteBranches(stuck, finding);
  const std::vector<Sentence> general = std::exchange(finding.helps, {});
  const bool found =
      std::ranges::any_of(kCauses, [&](auto blame) { return blame(stuck, finding); });
  if (!found || info(finding.marked).helpsAtAnySite || finding.kind == Kind::Callsite) {
    append(finding.helps, general);
  }
}

}  // namespace checked_nccl
