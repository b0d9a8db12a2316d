#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "c10d/cuda/gpu.hpp"
#include "runtime/channel/sampling.hpp"

namespace checked_nccl {

/// Whether a tensor's elements can be read.
bool canSummarize(const at::Tensor& tensor);

/// Takes the summaries of tensors on their own devices and current streams, with no wait for a GPU.
class SampleBuilder final : public PendingSample {
 public:
  explicit SampleBuilder(Gpu& gpu) : gpu_(gpu) {}

  /// Adds a tensor. `summary` has its key and name. With `values`, it can also say
  /// how far copies differ.
  void add(const at::Tensor& tensor, TensorSummary summary, bool values);

  /// Starts the sums of the tensors so far on their way to the host. With `wait`, they get there.
  void send(bool wait);

  /// All of the sample but its tensors and digest.
  Sample& sample() { return sample_; }

  State poll() override;
  SamplePtr finish() override;

 private:
  /// The sizes in bytes of a tensor's three parts, which follow each other in its batch.
  struct Extent {
    std::size_t wordSums = 0;
    std::size_t valueSums = 0;
    std::size_t last = 0;
  };

  /// Consecutive tensors of one device.
  struct Batch {
    std::vector<Extent> extents;
    std::vector<at::Tensor> parts;  ///< Until it is sent.
    at::Tensor bytes;               ///< From then on.
    std::shared_ptr<GpuProgress> progress;
    c10::Device device = c10::kCPU;
  };

  Gpu& gpu_;
  Sample sample_;
  std::vector<Batch> batches_;
};

/// Whether a tensor can be read now without a wait, and outside any CUDA graph.
bool canSampleOn(Gpu& gpu, c10::Device device);

/// Says why sampling is given up.
Gap lostSample(const std::string& subject, const std::exception& error);

}  // namespace checked_nccl
