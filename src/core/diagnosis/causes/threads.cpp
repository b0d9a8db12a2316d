// Two threads that use one group make their calls in an order that is up to timing.

#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {
namespace {

bool onOtherThreads(const Call& a, const Call& b) {
  return a.thread && b.thread && a.thread != b.thread;
}
bool offMainThread(const Call& call) { return !call.thread.value_or("").empty(); }

}  // namespace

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

}  // namespace checked_nccl
