// Faults of GPUs and of the links between them.

#include "core/diagnosis/gpus.hpp"

#include "core/base/timing.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

Ranks firstFew(const Ranks& ranks) {
  constexpr std::ptrdiff_t kMostGpusNoted = 2;
  return {ranks.begin(), ranks.begin() + std::min(std::ssize(ranks), kMostGpusNoted)};
}

std::string gpusOf(const Ranks& ranks) {
  return agree(ranks, "the GPU of ", "the GPUs of ") + rankList(ranks);
}

std::string gpuOf(const Status& status) {
  const std::string& device = status.gpu.health.device;
  return gpusOf({status.rank}) + (device.empty() ? "" : cat(" (", device, ")"));
}

std::string callAt(const Wait& call) {
  const Stack& stack = call.call->site->stack;
  return cat("the ", info(call.call->op).name, stack.empty() ? "" : " at " + fullPlace(stack));
}

/// The latest of the calls that the GPU has finished and that pass the test.
const Wait* lastEnded(const Status& status, FunctionRef<bool(const Wait&)> test) {
  const Wait* last = nullptr;
  for (const Wait& call : status.gpu.ended) {
    last = test(call) && (last == nullptr || call.launch > last->launch) ? &call : last;
  }
  return last;
}

/// Adds what has changed in the hardware of the ranks that were asked, that of the suspects first.
/// Returns the ranks where it is a fault.
std::map<Blame, Ranks> noteHardware(const Snapshot& snapshot, Finding& finding) {
  constexpr std::size_t kMostNotes = 4;
  std::map<std::tuple<bool, Blame, std::string>, Ranks> facts;
  std::map<Blame, Ranks> faulty;
  for (const auto& [rank, entry] : snapshot.ranks) {
    for (std::size_t i = 0; entry.status && i < entry.status->gpu.health.facts.size(); ++i) {
      const auto& [blame, text] = entry.status->gpu.health.facts[i];
      facts[{!std::ranges::binary_search(finding.suspects, rank), blame, text}].push_back(rank);
      faulty[blame].push_back(rank);
    }
  }
  std::size_t noted = 0;
  for (auto fact = facts.begin(); fact != facts.end() && ++noted <= kMostNotes; ++fact) {
    const auto& [innocent, blame, text] = fact->first;
    finding.note(
        "hardware"_code, "since the first GPU call, ",
        blame == Blame::Network ? "the host of " + rankList(fact->second) : gpusOf(fact->second),
        ": ", text);
  }
  return faulty;
}

/// Between ranks that have all done their part, only the hardware's word makes a suspect.
void blameLinks(const Snapshot& snapshot, const Ranks& parties, Finding& finding) {
  std::map<Blame, Ranks> faulty = noteHardware(snapshot, finding);
  finding.blame = Blame::Network;
  for (const Blame blame : {Blame::Network, Blame::Gpu}) {
    const Ranks ranks = sorted(without(parties, without(parties, faulty[blame])));
    if (!ranks.empty() && ranks.size() < parties.size()) {
      finding.suspects = ranks;
      finding.blame = blame;
    }
  }
}

/// After a fault CUDA answers no query, but a call that a peer has finished was reached here too.
void noteWhen(const Snapshot& snapshot, const Status& status, Finding& finding) {
  const Wait* after = lastEnded(status, [](const Wait&) { return true; });
  const Wait* before = nullptr;
  for (const Wait& call : status.gpu.lost) {
    const bool reached = info(call.call->op).waitsForAll &&
                         std::ranges::any_of(snapshot.members(call.callId.lane), [&](Rank member) {
                           const LaneStatus* lane = snapshot.lane(member, call.callId.lane);
                           return lane != nullptr && lane->finished > call.callId.number;
                         });
    after = reached ? &call : after;
    before = reached ? nullptr : before != nullptr ? before : &call;
  }
  const auto named = [&](const Wait& call) {
    return cat(callAt(call), " (", snapshot.nameOf(status.rank, call.callId), ")");
  };
  if (after != nullptr || before != nullptr) {
    finding.note("fault_between"_code,
                 after != nullptr ? "that was after it had reached " + named(*after) : "",
                 after != nullptr && before != nullptr ? "; " : "",
                 before != nullptr
                     ? cat("it was not seen to finish ", named(*before), " or any later call")
                     : "");
  }
}

/// A failed GPU cannot say which of its calls had ended, so the finding is about the one that the
/// other members have come to.
void showPeersCall(const StuckCall& stuck, const Ranks& failed, Finding& finding) {
  const Ranks others = sorted(without(stuck.lane.members, failed));
  Wait call = ownWait(stuck);
  for (const Rank rank : call.callId.p2p ? Ranks{} : others) {
    if (const LaneStatus* lane = stuck.snapshot.lane(rank, stuck.lane.id)) {
      finding.seq = call.callId.number =
          std::max(call.callId.number + 1, std::min(lane->finished + 1, lane->submitted)) - 1;
    }
  }
  if (call.callId == stuck.pending.callId) {
    finding.rows = stuck.callRows(failed);
    return;
  }
  for (const Rank rank : others) {
    const Status* status = stuck.snapshot.status(rank);
    if (const Wait* side = status != nullptr ? sideOf(*status, rank, call) : nullptr) {
      addRow(finding.rows, {.ranks = {rank}, .call = side->call});
    }
  }
}

}  // namespace

std::string describe(const Status& status, const GpuWork& work) {
  const std::uint64_t stream = work.before != nullptr ? work.before->stream : work.thread->stream;
  const Wait* after = lastEnded(status, [&](const Wait& call) {
    return call.stream == stream && (work.before == nullptr || call.launch < work.before->launch);
  });
  return cat("work that was queued ",
             after != nullptr ? cat("after ", callAt(*after), " and ") : "",
             work.before != nullptr       ? "before " + callAt(*work.before)
             : work.thread->stack.empty() ? "before that wait"
                                          : "before the wait at " + fullPlace(work.thread->stack));
}

Row unreachedRow(const Snapshot& snapshot, Rank rank, const Wait& call) {
  return {.ranks = {rank},
          .call = call.call,
          .state = {"gpu_not_there"_code,
                    cat("its GPU has not reached ", call.callId.p2p ? "this, in " : "",
                        snapshot.nameOf(rank, call.callId))}};
}

Ranks blameGpuWork(const StuckCall& stuck, const Delays& delays, Time waited, Finding& finding) {
  const Snapshot& snapshot = stuck.snapshot;
  // A GPU that has finished something meanwhile may just have been given a lot to do.
  Ranks ranks = where(finding.suspects, [&](Rank rank) {
    const std::optional<GpuWork> work = delays.gpuWorkOf(rank);
    return work && work->standstill >= waited / 2;
  });
  if (ranks.empty()) {
    return ranks;
  }
  for (const Rank rank : firstFew(ranks)) {
    const Status& status = *snapshot.status(rank);
    finding.note("gpu_work"_code, gpuOf(status), " has not finished ",
                 describe(status, delays.gpuWorkOf(rank).value_or(GpuWork{})));
  }
  finding.help(
      "find_the_kernel"_code,
      "Look there for a kernel that is this long or never ends. With CUDA_LAUNCH_BLOCKING=1, "
      "this report gives the line that launches it. If the same work ends on other GPUs, test this "
      "one.");
  noteHardware(snapshot, finding);
  if (ranks.size() == snapshot.ranks.size()) {  // All are at the same work, as far as is known.
    finding.suspects.clear();
    finding.summary = cat("no GPU has reached the call after ", seconds(waited));
  } else if (ranks == finding.suspects) {
    finding.blame = Blame::Gpu;
    finding.summary = cat("waited ", seconds(waited), " for ", gpusOf(ranks));
  }
  return ranks;
}

bool blameSilenceOrLinks(const StuckCall& stuck, const Delays& delays, Time waited,
                         Finding& finding) {
  const Snapshot& snapshot = stuck.snapshot;
  if (!delays.endless().empty()) {
    const auto [rank, call] = delays.endless().front();
    const Ranks parties = sorted(partiesOf(snapshot, rank, *call));
    if (call->callId != stuck.pending.callId) {
      finding.rows.push_back(
          {.ranks = call->callId.p2p ? Ranks{rank} : parties,
           .call = call->call,
           .state = {"call_runs"_code, "under way in " + snapshot.nameOf(rank, call->callId)}});
    }
    finding.summary =
        cat(call->callId == stuck.pending.callId
                ? "every GPU has entered the call, but it"
                : cat("it waits for ", callAt(*call), ", which every GPU has entered, and which"),
            " has not ended after ", seconds(waited));
    finding.note("all_inside"_code,
                 "the calls match, and no GPU has earlier work left, so the program is not what "
                 "holds it up");
    finding.help("check_the_links"_code, "Look at NCCL, and at the network or NVLink between ",
                 rankList(parties), ". With NCCL_DEBUG=INFO, NCCL logs which links it uses.");
    blameLinks(snapshot, parties, finding);
    return true;
  }
  const Ranks parties = sorted(partiesOf(snapshot, snapshot.self, ownWait(stuck)));
  const Ranks silent = where(parties, [&](Rank rank) {
    const Status* status = snapshot.status(rank);
    return status != nullptr && status->gpu.silence >= std::max(kLingering, waited / 2);
  });
  if (silent.empty() || silent.size() == parties.size()) {
    return false;
  }
  finding.suspects = silent;
  finding.summary =
      cat("waited ", seconds(waited), ", and CUDA does not answer on ", rankList(silent));
  finding.rows.push_back(
      {.ranks = silent, .state = {"cuda_silent"_code, "gets no answer from CUDA"}});
  finding.help("check_the_driver"_code, "See whether nvidia-smi still answers on the host of ",
               rankList(silent),
               ", and look for an Xid in its kernel's log. A thread that is blocked in CUDA can "
               "also hold up all others.");
  const Ranks faulty = noteHardware(snapshot, finding)[Blame::Gpu];
  finding.blame = without(silent, faulty).empty() ? Blame::Gpu : Blame::Unknown;
  return true;
}

std::optional<Diagnosis> diagnoseDevice(const StuckCall& stuck) {
  const Snapshot& snapshot = stuck.snapshot;
  const PendingCall& pending = stuck.pending;
  // A rank can still make its CPU calls, as to tell the others of its trouble.
  const Ranks parties = sorted(partiesOf(snapshot, snapshot.self, ownWait(stuck)));
  const Ranks failed = where(parties, [&](Rank rank) {
    const Status* status = snapshot.status(rank);
    return status != nullptr && status->gpu.health.fault &&
           (pending.call->onGpu ||
            (!pending.matched && rank != snapshot.self && snapshot.departed(rank, stuck.lane.id)));
  });
  if (failed.empty() || pending.finished) {
    return std::nullopt;
  }
  // It takes another round for the hardware's word, and for other GPUs that have failed alike.
  Diagnosis diagnosis{.finding = stuck.finding(Kind::DeviceError), .maxWait = kHardwareWait};
  Finding& finding = diagnosis.finding;
  const GpuFault fault = snapshot.status(failed.front())->gpu.health.fault.value_or(GpuFault{});
  finding.suspects = failed;
  const bool alike = std::ranges::all_of(failed, [&](Rank rank) {
    return snapshot.status(rank)->gpu.health.fault.value_or(fault).code == fault.code;
  });
  finding.summary = cat(gpusOf(failed), agree(failed, " has failed", " have failed"),
                        alike ? ": " + fault.text : ", with different errors");
  showPeersCall(stuck, failed, finding);
  append(finding.rows, stuck.absences(failed));
  for (const Rank rank : failed) {
    const Status& status = *snapshot.status(rank);
    append(diagnosis.groups, status.gpu.groups);
    if (status.cause && status.cause->kind == Kind::DeviceError) {
      diagnosis.known = status.cause;
    }
  }
  for (const Rank rank : firstFew(failed)) {
    const Status& status = *snapshot.status(rank);
    finding.note("cuda_error"_code, gpuOf(status), " gave CUDA error ",
                 status.gpu.health.fault.value_or(fault).code);
    noteWhen(snapshot, status, finding);
  }
  const Ranks faulty = noteHardware(snapshot, finding)[Blame::Gpu];
  finding.blame = without(failed, faulty).empty() ? Blame::Gpu : fault.blame;
  if (finding.blame != Blame::Gpu) {
    finding.help("find_the_failed_kernel"_code,
                 "Run again with CUDA_LAUNCH_BLOCKING=1, and the line that launches the failing "
                 "kernel raises the "
                 "error. An assert also prints its condition in the log of ",
                 rankList(failed), ", and compute-sanitizer finds a bad address.");
  }
  if (finding.blame != Blame::Program) {
    finding.help("test_the_gpu"_code, "Test ", gpusOf(failed),
                 ", as with dcgmi diag, and restart the job without ", agree(failed, "it", "them"),
                 finding.blame == Blame::Gpu ? "." : " if that fails.");
  }
  return diagnosis;
}

std::optional<Diagnosis> diagnoseLink(const StuckCall& stuck) {
  if (!stuck.pending.linkLost) {
    return std::nullopt;
  }
  const Snapshot& snapshot = stuck.snapshot;
  const Ranks members = sorted(stuck.lane.members);
  const Ranks cut = where(members, [&](Rank rank) {
    const LaneStatus* lane = snapshot.lane(rank, stuck.lane.id);
    return lane != nullptr && lane->linkLost;
  });
  const Ranks absent = where(members, [&](Rank rank) {
    return snapshot.silent(rank) || snapshot.departed(rank, stuck.lane.id);
  });
  Finding finding = stuck.finding(Kind::LinkError);
  finding.summary = cat("NCCL has lost a connection of ", rankList(cut));
  finding.rows = stuck.callRows();
  append(finding.rows, stuck.absences(absent));
  const auto wordsOf = [&](Rank rank) {
    return snapshot.lane(rank, stuck.lane.id)->linkLost.value_or("");
  };
  for (const Rank rank : firstFew(where(cut, [&](Rank rank) { return !wordsOf(rank).empty(); }))) {
    finding.note("nccls_words"_code, "NCCL's last warning on rank ", rank, " was: ", wordsOf(rank));
  }
  finding.help("log_nccl"_code, "With NCCL_DEBUG=WARN, NCCL logs each failure on its own rank.");
  blameLinks(snapshot, members, finding);
  if (!absent.empty() && finding.suspects.empty()) {  // Their end may be all that NCCL has noticed.
    finding.blame = Blame::Unknown;
  }
  return Diagnosis{.finding = std::move(finding)};
}

}  // namespace checked_nccl
