// NCCL's communicators, groups and launches.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <random>
#include <sstream>
#include <utility>

#include "communicator.hpp"

namespace softgpu {
namespace {

enum Tag : std::uint8_t { kRingTag, kSendTag, kRecvTag, kSplitTag, kEndTag };

struct Call {
  Stream* stream;
  std::vector<Transfer> transfers;
  std::function<void(Communicator&)> body;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

struct Group {
  int depth = 0;
  std::vector<std::pair<CommunicatorPtr, std::vector<Call>>> calls;
  std::vector<std::function<ncclResult_t()>> chores;
};
thread_local Group group;

bool connected(const Communicator& comm, const Call& call) {
  static const bool lazy = setting("SOFTGPU_LAZY_CONNECT", 1) != 0;
  return !lazy || ((!call.body || comm.ringConnected) &&
                   std::ranges::all_of(call.transfers, [&](const Transfer& transfer) {
                     return comm.directConnected.contains({transfer.peer, transfer.sends});
                   }));
}

/// The first collective, and the first message each way between two ranks, block the calling thread
/// until the peers make theirs.
bool connect(Communicator& comm, const std::vector<Call>& calls) {
  std::vector<Transfer> fresh;
  bool ring = false;
  for (const Call& call : calls) {
    if (!connected(comm, call)) {
      ring = ring || (call.body && !std::exchange(comm.ringConnected, true));
      std::ranges::copy_if(call.transfers, std::back_inserter(fresh), [&](const Transfer& t) {
        return comm.directConnected.insert({t.peer, t.sends}).second;
      });
    }
  }
  std::vector<std::string> ignored(1);
  const auto tell = [&](const Transfer& t) {
    return comm.tell(t.peer, t.sends ? kSendTag : kRecvTag, {});
  };
  const auto hear = [&](const Transfer& t) {
    return comm.hear(t.peer, t.sends ? kRecvTag : kSendTag, ignored[0]);
  };
  return std::ranges::all_of(fresh, tell) && std::ranges::all_of(fresh, hear) &&
         (!ring || comm.gather(kRingTag, {}, ignored));
}

/// A group's calls on one communicator are one kernel, which follows that communicator's last one
/// and all the streams that were named.
void enqueueKernel(const CommunicatorPtr& comm, const std::vector<Call>& calls) {
  Stream& stream = *calls.front().stream;
  const bool captured = stream.capture() != nullptr;
  for (const Call& call : calls) {
    if (!captured && call.stream != &stream) {
      stream.follow(call.stream->mark());
    }
  }
  if (!captured) {
    stream.follow(comm->lastKernel);
  }
  stream.push([comm, calls] {
    if (trapped() != cudaSuccess) {
      return;
    }
    comm->sufferFaults();
    std::vector<Transfer> transfers;
    for (const Call& call : calls) {
      transfers.insert(transfers.end(), call.transfers.begin(), call.transfers.end());
      if (call.body) {
        call.body(*comm);
      }
    }
    comm->move(std::move(transfers));
  });
  if (!captured) {
    comm->lastKernel = stream.mark();
    for (const Call& call : calls) {
      if (call.stream != &stream) {
        call.stream->follow(comm->lastKernel);
      }
    }
    countCollective(comm->device);
  }
}

ncclResult_t worse(ncclResult_t first, ncclResult_t second) {
  return first == ncclSuccess || (first == ncclInProgress && second != ncclSuccess) ? second
                                                                                    : first;
}

ncclResult_t inGroup(std::function<ncclResult_t()> chore) {
  ncclGroupStart();
  group.chores.push_back(std::move(chore));
  return ncclGroupEnd();
}

CommunicatorPtr make(ncclComm_t* handle, int rank, int size, bool blocking) {
  const auto comm = std::make_shared<Communicator>("", rank, size, blocking);
  comm->self = comm;
  *handle = reinterpret_cast<ncclComm_t>(comm.get());
  return comm;
}

bool blocks(const ncclConfig_t* config, bool fallback) {
  const bool given = config != nullptr && config->blocking != NCCL_CONFIG_UNDEF_INT;
  return setting("NCCL_COMM_BLOCKING", given ? config->blocking : fallback) != 0;
}

ncclResult_t awaitKernels(Communicator& comm) {
  if (const SignalPtr last = comm.lastKernel) {
    last->wait();
  }
  return ncclSuccess;
}

ncclResult_t finalize(Communicator& comm) {
  awaitKernels(comm);
  if (NCCL_VERSION_CODE >= NCCL_VERSION(2, 31, 2) && !std::exchange(comm.finalized, true)) {
    comm.meetOnHost(kEndTag);
  }
  return ncclSuccess;
}

}  // namespace

ncclResult_t launch(ncclComm_t handle, cudaStream_t stream, std::vector<Transfer> transfers,
                    std::function<void(Communicator&)> body) {
  Communicator& comm = communicatorOf(handle);
  if (comm.aborted || comm.state != ncclSuccess) {
    return comm.aborted || comm.state == ncclInProgress ? ncclInvalidArgument : comm.state.load();
  }
  const int before = std::exchange(currentDevice(), comm.device);
  Call call{&Stream::of(stream), std::move(transfers), std::move(body)};
  currentDevice() = before;
  if (call.stream->device != comm.device) {
    return ncclUnhandledCudaError;
  }
  ncclGroupStart();
  auto entry = std::ranges::find_if(group.calls, [&](auto& e) { return e.first.get() == &comm; });
  if (entry == group.calls.end()) {
    entry = group.calls.insert(entry, {comm.self, {}});
  }
  entry->second.push_back(std::move(call));
  return ncclGroupEnd();
}

}  // namespace softgpu

using namespace softgpu;

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return lastWarning; }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kNames{
      "success",          "CUDA error",    "system error", "internal error",
      "invalid argument", "invalid usage", "remote error", "NCCL operation in progress"};
  return static_cast<std::size_t>(result) < kNames.size() ? kNames.at(result) : "unknown";
}

ncclResult_t ncclGroupStart() { return ++group.depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group.depth != 1) {
    return group.depth == 0 ? ncclInvalidUsage : (--group.depth, ncclSuccess);
  }
  const Group ended = std::exchange(group, {});
  ncclResult_t result = ncclSuccess;
  for (const auto& chore : ended.chores) {
    result = worse(result, chore());
  }
  for (const auto& [comm, calls] : ended.calls) {
    const auto job = [comm = comm, calls = calls] {
      if (!connect(*comm, calls)) {
        return comm->aborted ? ncclInternalError : ncclRemoteError;
      }
      enqueueKernel(comm, calls);
      return ncclSuccess;
    };
    result = worse(result, comm->perform(job));
  }
  return result;
}

/// Connects as the calls would, and then drops them.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  info->estimatedTime = 0;
  for (const auto& [comm, calls] : std::exchange(group, {}).calls) {
    if (!connect(*comm, calls)) {
      return ncclRemoteError;
    }
    info->estimatedTime += static_cast<float>(calls.size());
  }
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%d-%x", ::getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const CommunicatorPtr comm = make(handle, rank, size, blocks(config, true));
  const std::string name(id.internal, ::strnlen(id.internal, sizeof id.internal));
  return inGroup([=] { return comm->perform([=] { return comm->join(name, rank, size); }); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* handle, int size, int rank, int,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(handle, size, ids[0], rank, config);
}

/// Blocks until every rank of the parent has made its split, whatever its color.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* childHandle,
                           ncclConfig_t* config) {
  const CommunicatorPtr parent = communicatorOf(handle).self;
  const bool childBlocks = blocks(config, parent->blocking);
  const std::string name = parent->id + "/" + std::to_string(++parent->splits);
  *childHandle = nullptr;
  const auto job = [=] {
    std::vector<std::string> wishes;
    if (!parent->gather(kSplitTag, std::to_string(color) + " " + std::to_string(key), wishes)) {
      return ncclRemoteError;
    }
    if (color == NCCL_SPLIT_NOCOLOR) {
      return ncclSuccess;
    }
    int rank = 0, size = 0;
    for (int peer = 0, itsColor = 0, itsKey = 0; peer < parent->size; ++peer) {
      std::istringstream(wishes[peer]) >> itsColor >> itsKey;
      size += itsColor == color;
      rank += itsColor == color && std::pair(itsKey, peer) < std::pair(key, parent->rank);
    }
    ncclComm_t child = nullptr;
    const int before = std::exchange(currentDevice(), parent->device);
    const ncclResult_t result =
        make(&child, rank, size, childBlocks)->join(name + "/" + std::to_string(color), rank, size);
    currentDevice() = before;
    *childHandle = child;
    return result;
  };
  return inGroup([=] { return parent->perform(job); });
}

/// Takes only the ranks that stay. The parent's kernels are waited for, or else cut short.
ncclResult_t ncclCommShrink(ncclComm_t handle, int* excluded, int count, ncclComm_t* childHandle,
                            ncclConfig_t* config, int flags) {
  Communicator& parent = communicatorOf(handle);
  if (flags == NCCL_SHRINK_ABORT) {
    parent.abort();
  }
  awaitKernels(parent);
  const int rank =
      parent.rank - static_cast<int>(std::count_if(excluded, excluded + count,
                                                   [&](int r) { return r < parent.rank; }));
  const int size = parent.size - count;
  return make(childHandle, rank, size, blocks(config, parent.blocking))
      ->join(parent.id + "/shrunk", rank, size);
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  const CommunicatorPtr comm = communicatorOf(handle).self;
  return inGroup([=] { return comm->perform([=] { return finalize(*comm); }); });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  const CommunicatorPtr comm = handle ? std::move(communicatorOf(handle).self) : nullptr;
  return comm ? inGroup([=] { return finalize(*comm); }) : ncclSuccess;
}

/// It waits for the communicator's kernels, which may be queued behind another's.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle != nullptr) {
    communicatorOf(handle).abort();
  }
  return ncclCommDestroy(handle);
}

ncclResult_t ncclCommRevoke(ncclComm_t handle, int) {
  communicatorOf(handle).abort();
  return awaitKernels(communicatorOf(handle));
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  return handle ? (*error = communicatorOf(handle).state, ncclSuccess) : ncclInvalidArgument;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return *count = communicatorOf(comm).size, ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return *rank = communicatorOf(comm).rank, ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return *device = communicatorOf(comm).device, ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t, void* buffer, size_t, void** handle) {
  return *handle = buffer, ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  return cudaMalloc(pointer, size) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* pointer) { return cudaFree(pointer), ncclSuccess; }
}
