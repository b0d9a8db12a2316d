// A tensor's checksum hashes its last elements, and the sums of each column of the others as
// integers. So a change to any one element changes what is hashed, and every device gets the same
// result in whatever order it adds. A reduction needs no copy of the tensor.

#include "c10d/checks/tensor_summary.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <bit>

#include "core/base/hash.hpp"
#include "core/base/types.hpp"
#include "core/checks/values/sketch.hpp"

namespace checked_nccl {
namespace {

at::ScalarType wordOf(std::size_t bytes) {
  return std::array{at::kByte, at::kShort, at::kInt, at::kLong}.at(std::bit_width(bytes) - 1);
}

/// Keeps these ops from autograd, autocast, and the program's dispatch modes.
struct PlainOps {
  at::AutoDispatchBelowADInplaceOrView below;
  c10::impl::ExcludeDispatchKeyGuard plain{c10::autocast_dispatch_keyset | c10::python_ks};
};

/// Some consecutive elements in logical order. Only the rows that hold them are ever copied.
at::Tensor stretch(const at::Tensor& tensor, std::int64_t begin, std::int64_t count) {
  if (tensor.is_contiguous()) {
    return tensor.view(-1).narrow(0, begin, count);
  }
  const std::int64_t row = tensor.numel() / tensor.size(0);
  const std::int64_t first = begin / row;
  const std::int64_t last = (begin + count - 1) / row;
  const at::Tensor rows =
      first == last ? tensor.select(0, first) : tensor.slice(0, first, last + 1).contiguous();
  return stretch(rows, begin - first * row, count);
}

struct ColumnSums {
  void add(const at::Tensor& rows, at::ScalarType word, std::optional<Element> element) {
    const at::ScalarType wide = element == Element::Float64 ? at::kDouble : at::kFloat;
    if (rows.is_cpu()) {  // ATen would take five times as long.
      words = words.defined() ? words : at::zeros({kSummaryColumns}, word);
      values = values.defined() || !element ? values : at::zeros({kSummaryColumns}, wide);
      addToColumnSums(
          {rows.const_data_ptr(), static_cast<std::size_t>(rows.size(0)), rows.itemsize(), element},
          words.data_ptr(), element ? values.data_ptr() : nullptr);
      return;
    }
    const auto plus = [](const at::Tensor& total, const at::Tensor& more) {
      return total.defined() ? total.add_(more) : more;
    };
    words = plus(words, rows.view(word).sum(0, false, word));
    values = element ? plus(values, rows.sum(0, false, wide)) : values;
  }

  at::Tensor words;
  at::Tensor values;
};

constexpr auto kWidth = static_cast<std::int64_t>(kColumns);

/// ATen needs a few 8-byte temporaries for each element, so it is given this many at a time.
constexpr std::int64_t kChunk = 1 << 19;

at::Tensor flat(const Span& span) {
  return span.tensor.detach().view(-1).narrow(0, span.begin, span.count);
}

const std::byte* address(const Span& span) {
  return static_cast<const std::byte*>(span.tensor.const_data_ptr()) +
         span.begin * span.tensor.element_size();
}

/// Calls `add` with blocks of whole rows, and with a column of a number for each row.
void forEachBlock(const at::Tensor& items, FunctionRef<std::uint64_t(std::uint64_t)> numberOfRow,
                  FunctionRef<void(const at::Tensor&, const at::Tensor&)> add) {
  for (std::int64_t begin = 0; begin < items.numel(); begin += kChunk) {
    const std::int64_t count = std::min(kChunk, items.numel() - begin);
    const std::int64_t rows = (count + kWidth - 1) / kWidth;
    at::Tensor block = items.narrow(0, begin, count);
    if (count % kWidth != 0) {
      block = at::constant_pad_nd(block, {0, rows * kWidth - count});
    }
    const at::Tensor numbers = at::empty({rows, 1}, at::kLong);
    for (std::int64_t row = 0; row < rows; ++row) {
      numbers.data_ptr<std::int64_t>()[row] =
          static_cast<std::int64_t>(numberOfRow(static_cast<std::uint64_t>(begin / kWidth + row)));
    }
    add(block.view({rows, kWidth}), numbers.to(items.device(), at::kLong, /*non_blocking=*/true));
  }
}

}  // namespace

bool canSummarize(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_meta() && !tensor.is_quantized() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch() &&
         (tensor.numel() == 0 || (tensor.has_storage() && tensor.storage().data() != nullptr));
}

bool canSampleOn(Gpu& gpu, c10::Device device) { return device.is_cpu() || !gpu.capturing(device); }

Gap lostSample(const std::string& subject, const std::exception& error) {
  return Gap::off(Check::Replicas, "sample_unreadable"_finding,
                  cat(subject, " could not be read: ", firstLine(error.what())), Gap::Cause::Fault);
}

void loadSampleKernels(Gpu& gpu, c10::Device device) {
  static std::array<std::atomic<bool>, INT8_MAX> loaded;
  if (!device.is_cuda() || loaded.at(static_cast<std::size_t>(device.index())).exchange(true)) {
    return;
  }
  try {
    const PlainOps plain;
    const at::DisableRecordFunctionGuard unprofiled;
    SampleBuilder builder(gpu);
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
      builder.add(at::empty({3 * kSummaryColumns + 1}, at::device(device).dtype(type)), {}, true);
    }
    builder.send(false);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a real sample says so.
  }
}

// Up to torch 2.14, freeing pinned memory ends the process once a kernel has failed.
SampleBuilder::~SampleBuilder() {
  for (Batch& batch : batches_) {
    if (batch.progress && batch.progress->poll() == State::Failed) {
      std::ignore = batch.bytes.unsafeReleaseTensorImpl();
    }
  }
}

void SampleBuilder::add(const at::Tensor& tensor, TensorSummary summary, bool values) {
  constexpr std::int64_t kRowsInCopy = 1 << 11;
  const PlainOps plain;
  at::Tensor own = tensor.resolve_conj().resolve_neg();
  own = own.is_complex() ? at::view_as_real(own) : own;
  const at::ScalarType word = wordOf(own.itemsize());
  summary.element = values ? elementOf(own.scalar_type()) : std::nullopt;
  const std::int64_t rows = std::max<std::int64_t>(own.numel() / kSummaryColumns - 1, 0);
  // A GPU widens floats as it sums them. Other types, and other layouts, are copied first.
  const bool inPlace =
      own.is_contiguous() && (own.is_cpu() || !summary.element || own.is_floating_point());
  const std::int64_t most = inPlace ? rows : kRowsInCopy;
  ColumnSums sums;
  for (std::int64_t row = 0; row < rows; row += most) {
    const std::int64_t count = std::min(most, rows - row);
    sums.add(
        stretch(own, row * kSummaryColumns, count * kSummaryColumns).view({count, kSummaryColumns}),
        word, summary.element);
  }
  const std::int64_t rest = own.numel() - rows * kSummaryColumns;
  const at::Tensor last = stretch(own, rows * kSummaryColumns, rest).as_strided({rest}, {1});
  if (batches_.empty() || batches_.back().parts.empty() || batches_.back().device != own.device()) {
    batches_.push_back({.device = own.device()});
  }
  Batch& batch = batches_.back();
  const auto keep = [&](const at::Tensor& part) {
    return part.defined() ? batch.parts.emplace_back(part.view(at::kByte)).nbytes() : 0;
  };
  batch.extents.push_back({keep(sums.words), keep(sums.values), keep(last)});
  sample_.tensors.push_back(std::move(summary));
}

void SampleBuilder::send(bool wait) {
  const PlainOps plain;
  for (Batch& batch : batches_) {
    if (batch.parts.empty()) {
      continue;
    }
    const at::Tensor joined = at::cat(std::exchange(batch.parts, {}));
    if (joined.is_cpu() || wait) {
      batch.bytes = joined.cpu();
    } else {
      batch.bytes = at::empty(joined.sizes(), at::dtype(at::kByte).pinned_memory(true));
      batch.bytes.copy_(joined, /*non_blocking=*/true);
      batch.progress = gpu_.mark(batch.device, false).progress;
    }
  }
}

GpuProgress::State SampleBuilder::poll() {
  for (const Batch& batch : batches_) {
    // Freeing pinned memory records an event on its stream, which a capture would swallow.
    const State state = !batch.progress                ? State::Done
                        : gpu_.capturing(batch.device) ? State::Pending
                                                       : batch.progress->poll();
    if (state != State::Done) {
      return state;
    }
  }
  return State::Done;
}

SamplePtr SampleBuilder::finish() {
  auto tensor = sample_.tensors.begin();
  for (const Batch& batch : batches_) {
    std::string_view bytes(static_cast<const char*>(batch.bytes.const_data_ptr()),
                           batch.bytes.nbytes());
    const auto take = [&](std::size_t count) {
      return std::exchange(bytes, bytes.substr(count)).substr(0, count);
    };
    for (const Extent& extent : batch.extents) {
      const std::string_view wordSums = take(extent.wordSums);
      tensor->columnSums = take(extent.valueSums);
      const std::string_view last = take(extent.last);
      tensor->lastElements = tensor->element ? last : "";
      tensor->checksum = hashOf(wordSums, last);
      sample_.head.digest += hashOf(tensor->key, tensor->checksum);
      ++tensor;
    }
  }
  return std::make_shared<const Sample>(std::move(sample_));
}

std::optional<Element> elementOf(at::ScalarType type) {
  constexpr std::array kTypes = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kByte,
                                 at::kChar, at::kShort,    at::kInt,   at::kLong};
  const auto* found = std::ranges::find(kTypes, type);
  return found == kTypes.end() ? std::nullopt
                               : std::optional(static_cast<Element>(found - kTypes.begin()));
}

Sketch sketchValues(const Span& span, bool withWords, bool portable) {
  Sketch sketch;
  if (span.tensor.is_cpu() && !portable) {
    sketch.addValues(address(span), static_cast<std::size_t>(span.count),
                     *elementOf(span.tensor.scalar_type()), span.salt, withWords);
    return sketch;
  }
  const at::TensorOptions device = span.tensor.device();
  const at::Tensor totals = at::zeros({2, kWidth}, device.dtype(at::kDouble));
  const at::Tensor columns = at::arange(kWidth, device.dtype(at::kLong));
  forEachBlock(
      flat(span), [&](std::uint64_t row) { return rowSigns(span.salt, row); },
      [&](const at::Tensor& block, const at::Tensor& signs) {
        const at::Tensor values = block.to(at::kDouble);
        const at::Tensor factors =
            signs.bitwise_right_shift(columns).bitwise_and_(1).mul_(-2).add_(1);
        totals[0].add_(values.mul(factors).sum(0));
        totals[1].add_(values.square().sum(0));
      });
  const at::Tensor host = totals.cpu();
  const auto* first = host.const_data_ptr<double>();
  sketch.sums.assign(first, first + kWidth);
  sketch.squares.assign(first + kWidth, first + 2 * kWidth);
  sketch.rows = static_cast<std::uint64_t>((span.count + kWidth - 1) / kWidth);
  sketch.add(withWords ? sketchWords(span, sizeof(std::uint64_t), portable) : Sketch{});
  return sketch;
}

Sketch sketchWords(const Span& span, std::size_t longestWord, bool portable) {
  const std::size_t bytes = std::min<std::size_t>(span.tensor.itemsize(), longestWord);
  Sketch sketch;
  if ((span.tensor.is_cpu() && !portable) || span.count == 0) {
    sketch.addWords(address(span),
                    static_cast<std::size_t>(span.count) * span.tensor.itemsize() / bytes, bytes,
                    span.salt);
    return sketch;
  }

  const auto mask = static_cast<std::int64_t>(~0ULL >> (64 - 8 * bytes));
  const at::Tensor totals = at::zeros({kWidth}, at::device(span.tensor.device()).dtype(at::kLong));
  forEachBlock(
      flat(span).view(wordOf(bytes)), [&](std::uint64_t row) { return rowWeight(span.salt, row); },
      [&](const at::Tensor& block, const at::Tensor& weights) {
        totals.add_(block.to(at::kLong).bitwise_and(mask).mul_(weights).sum(0));
      });
  const at::Tensor host = totals.cpu();
  sketch.words.assign(host.const_data_ptr<std::int64_t>(),
                      host.const_data_ptr<std::int64_t>() + kWidth);
  return sketch;
}

void countNonFinite(const Span& span, NonFinite& nonFinite) {
  for (std::int64_t begin = 0; begin < span.count; begin += kChunk) {
    const at::Tensor block = flat(span).slice(0, begin, begin + kChunk);
    const at::Tensor bad = block.isfinite().logical_not_();
    if (const auto count = bad.count_nonzero().item<std::int64_t>(); count != 0) {
      if (!nonFinite.any()) {
        nonFinite.first = nonFinite.total + begin + bad.to(at::kByte).argmax().item<std::int64_t>();
      }
      const auto nans = block.isnan().count_nonzero().item<std::int64_t>();
      nonFinite.nans += nans;
      nonFinite.infinities += count - nans;
    }
  }
  nonFinite.total += span.count;
}

}  // namespace checked_nccl
