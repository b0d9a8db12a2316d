// Stream capture, and what it forbids.

#include <map>
#include <thread>
#include <utility>

#include "device.hpp"

namespace softgpu {
namespace {

using GraphPtr = std::shared_ptr<Graph>;
using UserObject = std::shared_ptr<void>;

std::mutex mutex;
auto& capturers = *new std::map<GraphPtr, std::thread::id>;
thread_local cudaStreamCaptureMode threadMode = cudaStreamCaptureModeGlobal;

cudaStreamCaptureStatus statusOf(const GraphPtr& graph) {
  return !graph               ? cudaStreamCaptureStatusNone
         : graph->invalidated ? cudaStreamCaptureStatusInvalidated
                              : cudaStreamCaptureStatusActive;
}

/// A graph's handle is the graph, which stays in memory. Destroying it only empties it.
Graph& graphOf(void* handle) { return *static_cast<Graph*>(handle); }

cudaError_t empty(void* handle) {
  graphOf(handle).tasks.clear();
  graphOf(handle).retained.clear();
  return cudaSuccess;
}

}  // namespace

bool forbiddenByCapture() {
  if (threadMode == cudaStreamCaptureModeRelaxed) {
    return false;
  }
  const std::scoped_lock lock(mutex);
  for (const auto& [graph, thread] : capturers) {
    const bool own = thread == std::this_thread::get_id();
    if (own ? graph->mode != cudaStreamCaptureModeRelaxed
            : graph->mode == cudaStreamCaptureModeGlobal && threadMode == graph->mode) {
      graph->invalidated = true;
      return true;
    }
  }
  return false;
}

}  // namespace softgpu

using namespace softgpu;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  touch();
  std::swap(*mode, threadMode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  const GraphPtr graph(new Graph, [](Graph*) {});
  const std::scoped_lock lock(mutex);
  graph->id = ++captures;
  graph->mode = mode;
  capturers[graph] = std::this_thread::get_id();
  Stream::of(stream).joinCapture(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  const GraphPtr graph = Stream::of(stream).capture();
  if (!graph) {
    return fail(cudaErrorIllegalState);
  }
  const std::scoped_lock lock(mutex);
  graph->open = false;
  capturers.erase(graph);
  *handle = graph->invalidated ? nullptr : reinterpret_cast<cudaGraph_t>(graph.get());
  return fail(graph->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  touch();
  *status = statusOf(Stream::of(stream).capture());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* handle,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  touch();
  const GraphPtr graph = Stream::of(stream).capture();
  *status = statusOf(graph);
  if (graph && id != nullptr) {
    *id = graph->id;
  }
  if (handle != nullptr) {
    *handle = reinterpret_cast<cudaGraph_t>(graph.get());
  }
  if (dependencies != nullptr) {
    *dependencies = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graphOf(graph).tasks.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(
      new Graph{.tasks = graphOf(graph).tasks, .retained = graphOf(graph).retained});
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(runnable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  for (const Task& task : graphOf(runnable).tasks) {
    Stream::of(stream).push(task);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return empty(graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) { return empty(runnable); }

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy,
                                 unsigned, unsigned) {
  *object = reinterpret_cast<cudaUserObject_t>(new UserObject(data, destroy));
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  delete reinterpret_cast<UserObject*>(object);
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  graphOf(graph).retained.push_back(*reinterpret_cast<UserObject*>(object));
  return (flags & cudaGraphUserObjectMove) != 0 ? cudaUserObjectRelease(object, count)
                                                : cudaSuccess;
}
}
