#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "c10d/cuda/gpu.hpp"
#include "core/protocol/summary.hpp"
#include "runtime/channel/sampling.hpp"

namespace checked_nccl {

/// Nothing for a dtype whose sums are not checked.
std::optional<Element> elementOf(at::ScalarType type);

/// Some consecutive elements of a contiguous tensor.
struct Span {
  const at::Tensor& tensor;
  std::int64_t begin;
  std::int64_t count;
  std::uint64_t salt;
};

/// CPU memory is read in one fused pass. On any other device, or with `portable`, ATen operations
/// on the current stream give the same sketch, and only that comes to the host.
Sketch sketchValues(const Span& span, bool withWords, bool portable = false);

/// Elements that are longer than `longestWord` bytes count as several words.
Sketch sketchWords(const Span& span, std::size_t longestWord, bool portable = false);

/// Adds the span's NaNs and infinities, as if it followed the `nonFinite.total` elements so far.
void countNonFinite(const Span& span, NonFinite& nonFinite);

/// Whether a tensor's elements can be read.
bool canSummarize(const at::Tensor& tensor);

/// Takes the summaries of tensors on their own devices and current streams, with no wait for a GPU.
class SampleBuilder final : public PendingSample {
 public:
  explicit SampleBuilder(Gpu& gpu) : gpu_(gpu) {}
  ~SampleBuilder() override;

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

/// CUDA loads a kernel at its first use, which waits for all that run, and so perhaps for a call
/// whose peers wait for this host. This loads those of samples, before a device's first call.
void loadSampleKernels(Gpu& gpu, c10::Device device);

/// Whether a tensor can be read now without a wait, and outside any CUDA graph.
bool canSampleOn(Gpu& gpu, c10::Device device);

/// Says why sampling is given up.
Gap lostSample(const std::string& subject, const std::exception& error);

}  // namespace checked_nccl
