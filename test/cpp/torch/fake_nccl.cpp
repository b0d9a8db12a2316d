#include "fake_nccl.hpp"

#include <gtest/gtest.h>

#include <span>

namespace checked_nccl::test {
namespace {

using namespace std::chrono_literals;
using c10::ivalue::Future;

constexpr std::uint64_t kProgramsStream = 1;

struct FlagProgress final : GpuProgress {
  explicit FlagProgress(FakeStream::Flag given) : flag(std::move(given)) {}
  State poll() override { return *flag ? State::Done : State::Pending; }
  FakeStream::Flag flag;
};

class FakeWork final : public c10d::Work {
 public:
  FakeWork(FakeGpu& gpu, const Tensors& outputs) : gpu_(gpu) { future_->markCompleted(outputs); }

  bool isCompleted() override {
    ADD_FAILURE() << "a Work was polled, which can hang, and is illegal during a capture";
    return false;
  }

  /// Blocks the program's stream, and not the host.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    if (done) {
      gpu_.stream.push([&stream = gpu_.stream, flag = done] { stream.await(*flag); });
    }
    return true;
  }

  c10::intrusive_ptr<Future> getFuture() override { return future_; }
  c10::intrusive_ptr<Future> getFutureResult() override { return result; }

  FakeStream::Flag done;  ///< Null for a call inside a batch or a graph, which has no end.
  const c10::intrusive_ptr<Future> result = c10::make_intrusive<Future>(c10::AnyEnumType::get());

 private:
  FakeGpu& gpu_;
  const c10::intrusive_ptr<Future> future_ =
      c10::make_intrusive<Future>(c10::ListType::ofTensors());
};

/// Returns false if the communicator was aborted first.
bool spin(Fabric& fabric, std::unique_lock<std::mutex>& lock, const std::atomic<bool>& aborted,
          const std::function<bool()>& ready) {
  fabric.changed.notify_all();
  fabric.changed.wait(lock, [&] { return aborted || ready(); });
  return !aborted;
}

/// Reads any tensor's bytes as floats, as NCCL would if told so by one rank.
std::span<float> floats(const at::Tensor& tensor) {
  return {static_cast<float*>(tensor.data_ptr()), tensor.nbytes() / sizeof(float)};
}

}  // namespace

FakeStream::FakeStream()
    : thread_([this] {
        std::unique_lock lock(mutex_);
        while (true) {
          changed_.wait(lock, [&] { return stopping_ || !kernels_.empty(); });
          if (stopping_) {
            return;
          }
          std::function<void()> kernel = std::move(kernels_.front());
          kernels_.pop_front();
          lock.unlock();
          std::exchange(kernel, nullptr)();
          lock.lock();
        }
      }) {}

FakeStream::~FakeStream() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

FakeStream::Flag FakeStream::push(std::function<void()> kernel) {
  const auto flag = std::make_shared<std::atomic<bool>>(false);
  const std::scoped_lock lock(mutex_);
  kernels_.emplace_back([flag, kernel = std::move(kernel)] {
    kernel();
    *flag = true;
  });
  changed_.notify_all();
  return flag;
}

void FakeStream::await(const std::atomic<bool>& flag) const {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!flag && !stopping_) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline) << "a stream hangs";
    std::this_thread::sleep_for(200us);
  }
}

GpuMark FakeGpu::mark(c10::Device /*device*/, bool /*timed*/) {
  EXPECT_FALSE(graph) << "an event was recorded during a capture";
  return {std::make_shared<FlagProgress>(stream.push([] {})), kProgramsStream};
}

float FakeGpu::item(const at::Tensor& tensor) {
  stream.await(*stream.push([] {}));
  return floats(tensor).front();
}

FakeStream::Flag FakeGpu::hold() {
  auto released = std::make_shared<std::atomic<bool>>(false);
  stream.push([this, released] { stream.await(*released); });
  return released;
}

FakeNccl::FakeNccl(std::shared_ptr<Fabric> fabric, FakeGpu& gpu, int rank, int size)
    : Backend(rank, size), fabric_(std::move(fabric)), gpu_(gpu) {}

FakeNccl::~FakeNccl() { FakeNccl::abort(); }

void FakeNccl::abort() {
  const std::scoped_lock lock(fabric_->mutex);
  *aborted = true;
  fabric_->changed.notify_all();
}

void FakeNccl::connect() {
  if (!std::exchange(connected_, true)) {
    std::unique_lock lock(fabric_->mutex);
    ++fabric_->connected;
    TORCH_CHECK(spin(*fabric_, lock, *aborted, [&] { return fabric_->connected == getSize(); }),
                "the communicator was aborted");
  }
}

WorkPtr FakeNccl::launch(std::function<void()> kernel, const Tensors& outputs, bool async) {
  ++launches;
  const auto work = c10::make_intrusive<FakeWork>(gpu_, outputs);
  if (gpu_.graph) {
    gpu_.graph->push_back(std::move(kernel));
    return async ? work : nullptr;
  }
  if (!async) {
    gpu_.stream.push(std::move(kernel));
    return nullptr;
  }
  work->done = ownStream_.push(
      [this, kernel = std::move(kernel), result = work->result, before = gpu_.stream.push([] {})] {
        ownStream_.await(*before);
        kernel();
        result->markCompleted(
            static_cast<int>(*aborted ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS));
      });
  lastWork = c10::weak_intrusive_ptr<c10d::Work>(WorkPtr(work));
  return work;
}

WorkPtr FakeNccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  connect();
  const auto kernel = [fabric = fabric_, aborted = aborted, count = collectives_, size = getSize(),
                       tensor = tensors.front(), error = error] {
    std::unique_lock lock(fabric->mutex);
    Fabric::Rendezvous& rendezvous = fabric->calls[(*count)++];
    rendezvous.tensors.push_back(tensor);
    const auto ready = [&] {  // Different sizes hang. Different types of one size give garbage.
      return rendezvous.aborted ||
             std::ranges::count(rendezvous.tensors, tensor.nbytes(), &at::Tensor::nbytes) == size;
    };
    if (!spin(*fabric, lock, *aborted, ready) || rendezvous.aborted) {
      rendezvous.aborted = true;
      fabric->changed.notify_all();
      return;
    }
    if (!rendezvous.sum) {
      rendezvous.sum = tensor.new_zeros(tensor.sizes());
      for (const at::Tensor& part : rendezvous.tensors) {
        std::ranges::transform(floats(part), floats(*rendezvous.sum),
                               floats(*rendezvous.sum).begin(), std::plus{});
      }
    }
    std::ranges::copy(floats(*rendezvous.sum), floats(tensor).begin());
    floats(tensor).front() += error;
  };
  return launch(kernel, tensors, options.asyncOp);
}

WorkPtr FakeNccl::barrier(const c10d::BarrierOptions& options) {
  Tensors token = {at::zeros({1})};
  WorkPtr work = allreduce(token, {.asyncOp = options.asyncOp});
  if (!options.asyncOp) {
    gpu_.item(token.front());
  }
  return work;
}

WorkPtr FakeNccl::send(Tensors& tensors, int destination, int /*tag*/) {
  const auto kernel = [fabric = fabric_, aborted = aborted, tensor = tensors.front(),
                       link = std::pair(getRank(), destination)] {
    std::unique_lock lock(fabric->mutex);
    fabric->messages[link].push_back(tensor.clone());
    spin(*fabric, lock, *aborted,
         [&] { return tensor.numel() <= kEagerSize || fabric->messages[link].empty(); });
  };
  return launch(kernel, tensors, true);
}

WorkPtr FakeNccl::recv(Tensors& tensors, int source, int /*tag*/) {
  const auto kernel = [fabric = fabric_, aborted = aborted, tensor = tensors.front(),
                       link = std::pair(source, getRank())] {
    std::unique_lock lock(fabric->mutex);
    std::deque<at::Tensor>& queue = fabric->messages[link];
    if (spin(*fabric, lock, *aborted,
             [&] { return !queue.empty() && queue.front().nbytes() == tensor.nbytes(); })) {
      std::ranges::copy(floats(queue.front()), floats(tensor).begin());
      queue.pop_front();
      fabric->changed.notify_all();
    }
  };
  return launch(kernel, tensors, true);
}

BackendPtr FakeNccl::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                           const std::vector<int>& ranks,
                           const c10::intrusive_ptr<Options>& /*options*/) {
  const auto place = std::ranges::find(ranks, getRank());
  if (place == ranks.end()) {
    return nullptr;
  }
  const std::scoped_lock lock(fabric_->mutex);
  fabric_->child = fabric_->child ? fabric_->child : std::make_shared<Fabric>();
  return c10::make_intrusive<FakeNccl>(fabric_->child, gpu_,
                                       static_cast<int>(place - ranks.begin()),
                                       static_cast<int>(ranks.size()));
}

}  // namespace checked_nccl::test
