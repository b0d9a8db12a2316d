#pragma once

// A backend that behaves as docs/nccl.md says ProcessGroupNCCL does, on CPU tensors of float32,
// with a thread for each stream.

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "c10d/cuda/gpu.hpp"

namespace checked_nccl::test {

/// Runs kernels one after another.
class FakeStream {
 public:
  using Flag = std::shared_ptr<std::atomic<bool>>;

  FakeStream();
  ~FakeStream();

  /// Returns a flag that is set once the kernel has run.
  Flag push(std::function<void()> kernel);

  /// Blocks until the flag is set, or the stream is being destroyed.
  void await(const std::atomic<bool>& flag) const;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> kernels_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

/// One rank's GPU, with one stream for the program's own work.
class FakeGpu final : public Gpu {
 public:
  bool isKnown() override { return known; }
  std::optional<c10::Device> current() override { return c10::kCPU; }
  bool capturing(c10::Device /*device*/) override { return graph.has_value(); }
  GpuMark mark(c10::Device device, bool timed) override;
  std::string identity(c10::Device /*device*/) override { return {}; }

  /// As .item() does: waits for the stream, then reads the first element.
  float item(const at::Tensor& tensor);

  /// Keeps the stream busy until the returned flag is set.
  FakeStream::Flag hold();

  std::optional<std::vector<std::function<void()>>> graph;  ///< Present while capturing.
  bool known = true;
  FakeStream stream;
};

/// What the members of one communicator share.
struct Fabric {
  struct Rendezvous {
    std::vector<at::Tensor> tensors;
    std::optional<at::Tensor> sum;
    bool aborted = false;  ///< One rank's kernel has been, which lets the others end with no sum.
  };

  std::mutex mutex;
  std::condition_variable changed;
  int connected = 0;
  std::map<int, Rendezvous> calls;
  std::map<std::pair<int, int>, std::deque<at::Tensor>> messages;
  std::shared_ptr<Fabric> child;
};

class FakeNccl final : public c10d::Backend {
 public:
  /// A send of up to this many elements ends without its recv.
  static constexpr std::int64_t kEagerSize = 4;

  FakeNccl(std::shared_ptr<Fabric> fabric, FakeGpu& gpu, int rank, int size);
  ~FakeNccl() override;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "nccl"; }
  void waitForPendingWorks() override {}
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  BackendPtr split(const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device /*device*/) override { connected_ = true; }
  void setTimeout(std::chrono::milliseconds /*timeout*/) override {}
  void shutdown() override { wasShutDown = true; }
  void abort() override;

  std::atomic<int> launches = 0;
  std::atomic<bool> wasShutDown = false;
  const FakeStream::Flag aborted = std::make_shared<std::atomic<bool>>(false);
  c10::weak_intrusive_ptr<c10d::Work> lastWork{WorkPtr()};
  float error = 0;  ///< Added to the first element of this rank's sums.

 private:
  void connect();
  WorkPtr launch(std::function<void()> kernel, const Tensors& outputs, bool async);

  const std::shared_ptr<Fabric> fabric_;
  FakeGpu& gpu_;
  bool connected_ = false;
  const std::shared_ptr<int> collectives_ = std::make_shared<int>(0);  ///< Guarded by the fabric.
  FakeStream ownStream_;
};

}  // namespace checked_nccl::test
