// Streams and events.

#include <pthread.h>
#include <signal.h>

#include <array>
#include <thread>

#include "device.hpp"

namespace softgpu {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<Stream*> all;
};

Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

struct Event {
  struct Record {
    SignalPtr signal;
    std::shared_ptr<Graph> graph;
  };

  static Event& of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

  Record latest() {
    const std::scoped_lock lock(mutex);
    return record;
  }

  const int device = currentDevice();
  std::mutex mutex;
  Record record;
};

cudaError_t observe(cudaEvent_t event, bool wait) {
  const auto [signal, graph] = Event::of(event).latest();
  if (graph) {
    graph->invalidated = graph->invalidated || graph->open;
    return fail(cudaErrorCapturedEvent);
  }
  if (forbiddenByCapture()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  hangIf(suffers(Fault::Mute));
  if (signal && wait && trapped() == cudaSuccess) {
    signal->wait();
  }
  return signal && !signal->fired() && trapped() == cudaSuccess ? cudaErrorNotReady : trapped();
}

}  // namespace

void Signal::fire() {
  const std::scoped_lock lock(mutex_);
  time_ = Clock::now();
  fired_ = true;
  changed_.notify_all();
}

void Signal::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return fired(); });
}

Stream::Stream(int device, int priority) : device(device), priority(priority) {
  touch(device);
  const std::scoped_lock lock(registry().mutex);
  registry().all.push_back(this);
}

Stream& Stream::of(cudaStream_t handle) {
  if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread) {
    return *reinterpret_cast<Stream*>(handle);
  }
  static std::array<std::once_flag, kMostDevices> made;
  static std::array<Stream*, kMostDevices> defaults;
  const int device = currentDevice();
  std::call_once(made.at(device), [&] { defaults.at(device) = new Stream(device, 0); });
  return *defaults.at(device);
}

void Stream::synchronizeDevice(int device) {
  std::vector<SignalPtr> ends;
  {
    const std::scoped_lock lock(registry().mutex);
    for (Stream* stream : registry().all) {
      if (stream->device == device && !stream->capture() && !stream->idle()) {
        ends.push_back(stream->mark());
      }
    }
  }
  for (const SignalPtr& end : ends) {
    end->wait();
  }
}

void Stream::push(Task task) {
  if (const auto graph = capture()) {
    graph->tasks.push_back(std::move(task));
    return;
  }
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++unfinished_;
  if (!served_) {
    served_ = true;
    std::thread([this] { serve(); }).detach();
  }
  pushed_.notify_one();
}

void Stream::serve() {
  sigset_t all;
  ::sigfillset(&all);
  ::sigdelset(&all, SIGSEGV);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), "softgpu stream");
  std::unique_lock lock(mutex_);
  while (true) {
    pushed_.wait(lock, [&] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    --unfinished_;
  }
}

SignalPtr Stream::mark() {
  auto signal = std::make_shared<Signal>();
  if (idle()) {
    signal->fire();
  } else {
    push([signal] { signal->fire(); });
  }
  return signal;
}

void Stream::follow(SignalPtr signal) {
  if (signal && !signal->fired()) {
    push([signal = std::move(signal)] { signal->wait(); });
  }
}

bool Stream::idle() {
  const std::scoped_lock lock(mutex_);
  return unfinished_ == 0;
}

cudaError_t Stream::synchronize() {
  if (const auto graph = capture()) {
    graph->invalidated = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  mark()->wait();
  return trapped();
}

std::shared_ptr<Graph> Stream::capture() {
  const std::scoped_lock lock(mutex_);
  if (capture_ && !capture_->open) {
    capture_ = nullptr;
  }
  return capture_;
}

void Stream::joinCapture(std::shared_ptr<Graph> graph) {
  const std::scoped_lock lock(mutex_);
  capture_ = std::move(graph);
}

}  // namespace softgpu

using namespace softgpu;

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  if (forbiddenByCapture()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  touch();
  Stream::synchronizeDevice(currentDevice());
  return trapped();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  touch();
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = reinterpret_cast<cudaStream_t>(new Stream(currentDevice(), priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return Stream::of(stream).synchronize(); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = Stream::of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  touch();
  hangIf(suffers(Fault::Mute));
  const bool idle = stream == cudaStreamPerThread || Stream::of(stream).idle();
  return idle || trapped() != cudaSuccess ? trapped() : cudaErrorNotReady;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  Stream::of(stream).push([=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                  unsigned) {
  Stream::of(stream).push([=] { function(stream, cudaSuccess, data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  touch();
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  touch();
  delete &Event::of(event);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return observe(event, false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return observe(event, true); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t eventHandle, cudaStream_t handle, unsigned) {
  Event& event = Event::of(eventHandle);
  Stream& stream = Stream::of(handle);
  if (event.device != stream.device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  Event::Record record{nullptr, stream.capture()};
  record.signal = record.graph ? nullptr : stream.mark();
  const std::scoped_lock lock(event.mutex);
  event.record = std::move(record);
  return trapped();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Stream& stream = Stream::of(handle);
  const auto [signal, graph] = Event::of(event).latest();
  if (graph && graph->open) {
    stream.joinCapture(graph);
  } else if (!stream.capture()) {
    stream.follow(signal);
  }
  return trapped();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const SignalPtr from = Event::of(start).latest().signal;
  const SignalPtr to = Event::of(end).latest().signal;
  if (!from || !to || !from->fired() || !to->fired()) {
    return from && to ? cudaErrorNotReady : fail(cudaErrorInvalidResourceHandle);
  }
  *milliseconds = std::chrono::duration<float, std::milli>(to->time() - from->time()).count();
  return cudaSuccess;
}
}
