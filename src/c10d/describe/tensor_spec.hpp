#pragma once

// The pieces of a Call that are made in the same way for every backend.

#include <string>

#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// "float32"
const std::string& dtypeName(at::ScalarType type);

/// "float32[3, 4]"
std::string spell(const at::Tensor& tensor);

/// The dtype and shape, without the layout.
TensorSpec specOf(const at::Tensor& tensor);

/// With the layout that the tensor has if it is dense, and that its clone has in any case.
TensorSpec clonedSpec(const at::Tensor& tensor);

/// For a tensor whose memory the backend reads or writes directly. Gaps make the call invalid.
TensorSpec readAsItLies(Call& call, const at::Tensor& tensor, const char* backend);

/// Makes the call invalid, unless the call has a flaw already.
void noteLayoutsDiffer(Call& call, const TensorSpec& input, const TensorSpec& output);

/// The parts of an all_to_all_single, which are equal where there are no `splits`. Rows that
/// interleave in memory make the call invalid.
TensorSpecs rowsForEach(Call& call, const TensorSpec& whole, at::IntArrayRef strides,
                        at::IntArrayRef splits, std::size_t members);

void describeReduction(Call& call, const c10d::ReduceOp& op);

/// See `Call::bytes`.
std::uint64_t bytesPassed(const Operands& operands);

bool uneven(at::TensorList tensors);

}  // namespace checked_nccl
