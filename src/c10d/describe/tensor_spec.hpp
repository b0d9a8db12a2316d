#pragma once

// The pieces of a Call that are made in the same way for every backend.

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>
#include <string>

#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {

/// See `TensorSpec::order`.
inline std::vector<int> memoryOrder(at::IntArrayRef sizes, at::IntArrayRef strides) {
  std::vector<std::int64_t> telling;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != 1) {
      telling.push_back(strides[dim]);
    }
  }
  std::vector<int> order(telling.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{},
                           [&](int dim) { return telling[static_cast<std::size_t>(dim)]; });
  return std::ranges::is_sorted(order) ? std::vector<int>{} : order;
}

/// "float32"
inline const std::string& dtypeName(at::ScalarType type) {
  static const auto* const names = [] {
    auto* all = new std::array<std::string, static_cast<std::size_t>(at::ScalarType::NumOptions)>;
    for (std::size_t i = 0; i < static_cast<std::size_t>(at::ScalarType::Undefined); ++i) {
      (*all)[i] = c10::getDtypeNames(static_cast<at::ScalarType>(i)).first;
    }
    return all;
  }();
  return names->at(static_cast<std::size_t>(type));
}

/// The dtype and shape, without the layout.
inline TensorSpec specOf(const at::Tensor& tensor) {
  return {.dtype = dtypeName(tensor.scalar_type()),
          .shape = tensor.sizes().vec(),
          .sparseDims = tensor.is_sparse() ? static_cast<int>(tensor.sparse_dim()) : -1};
}

/// "float32[3, 4]"
inline std::string spell(const at::Tensor& tensor) { return spell(specOf(tensor)); }

/// With the layout that the tensor has if it is dense, and that its clone has in any case.
inline TensorSpec clonedSpec(const at::Tensor& tensor) {
  TensorSpec spec = specOf(tensor);
  if (!tensor.is_sparse() && !tensor.is_contiguous()) {
    spec.order =
        memoryOrder(tensor.sizes(), at::infer_dense_strides(tensor.sizes(), tensor.strides()));
  }
  return spec;
}

/// For a tensor whose memory the backend reads or writes directly. Gaps make the call invalid.
inline TensorSpec readAsItLies(Call& call, const at::Tensor& tensor, const char* backend) {
  if (!tensor.is_sparse() && !tensor.is_non_overlapping_and_dense()) {
    call.argumentError.why = cat(spell(tensor), " has strides ", bracketed(tensor.strides()),
                                 ", but ", backend, " ignores strides, and would use the ",
                                 tensor.numel(), " adjacent elements that start at the first");
  }
  return clonedSpec(tensor);
}

/// Makes the call invalid, unless the call has an argument error already.
inline void noteLayoutsDiffer(Call& call, const TensorSpec& input, const TensorSpec& output) {
  if (call.argumentError.why.empty()) {
    call.argumentError.why =
        cat("the input is ", spell(input), " and the output is ", spell(output),
            ", but the backend copies bytes from one to the other as they lie");
  }
}

/// The parts of an all_to_all_single, which are equal where there are no `splits`. Rows that
/// interleave in memory make the call invalid.
inline TensorSpecs rowsForEach(Call& call, const TensorSpec& whole, at::IntArrayRef strides,
                               at::IntArrayRef splits, std::size_t members) {
  const std::int64_t rows = whole.shape.front();
  TensorSpecs list(members, whole);
  for (std::size_t i = 0; i < members; ++i) {
    list[i].shape.front() = splits.empty() ? rows / static_cast<std::int64_t>(members) : splits[i];
    list[i].order = whole.order.empty() ? whole.order : memoryOrder(list[i].shape, strides);
  }
  if (rows > 1 && !whole.order.empty() && whole.order.front() != 0 && members > 1) {
    call.argumentError.why =
        cat("the rows of ", spell(whole), " do not lie one after another in memory");
  }
  return list;
}

inline void describeReduction(Call& call, const c10d::ReduceOp& op) {
  constexpr std::array<const char*, 9> kNames = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                                 "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  call.reduction.name =
      op.op_ < kNames.size() ? kNames.at(op.op_) : cat("ReduceOp(", int{op.op_}, ")");
  if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    const std::optional<double> factor = scalarPremultiplier(op);
    std::array<char, 32> text{};
    std::to_chars(text.data(), text.data() + text.size() - 1, factor.value_or(0));
    call.reduction.factor = factor ? text.data() : "a tensor";
  }
}

/// See `Call::bytes`.
inline std::uint64_t bytesPassed(const Operands& operands) {
  std::uint64_t bytes = 0;
  const auto count = [&](at::TensorList tensors) {
    for (const at::Tensor& tensor : tensors) {
      bytes += tensor.is_sparse() ? tensor._values().nbytes() : tensor.nbytes();
    }
  };
  count(operands.op == Op::Recv ? operands.outputs : operands.inputs);
  std::ranges::for_each(operands.inputLists, count);
  return bytes;
}

inline bool uneven(at::TensorList tensors) {
  return std::ranges::any_of(tensors,
                             [&](auto& t) { return t.sizes() != tensors.front().sizes(); });
}

}  // namespace checked_nccl
