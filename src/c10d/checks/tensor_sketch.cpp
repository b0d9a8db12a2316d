#include "c10d/checks/tensor_sketch.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>

#include "core/base/types.hpp"
#include "core/checks/values/sketch.hpp"

namespace checked_nccl {
namespace {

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
  constexpr std::array kWords = {at::kByte, at::kShort, at::kInt, at::kLong};
  const auto mask = static_cast<std::int64_t>(~0ULL >> (64 - 8 * bytes));
  const at::Tensor totals = at::zeros({kWidth}, at::device(span.tensor.device()).dtype(at::kLong));
  forEachBlock(
      flat(span).view(kWords.at(static_cast<std::size_t>(std::countr_zero(bytes)))),
      [&](std::uint64_t row) { return rowWeight(span.salt, row); },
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
