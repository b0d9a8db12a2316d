#include "c10d/describer.hpp"

#include <algorithm>
#include <numeric>

#include "c10d/tensor_spec.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

template <typename... Parts>
void require(bool condition, const Call& call, const Parts&... message) {
  if (!condition) {
    throw Malformed(cat(info(call.op).name, ": ", message...));
  }
}

void requireDense(const Call& call, at::TensorList tensors) {
  require(!tensors.empty(), call, "requires a non-empty tensor list");
  for (const at::Tensor& tensor : tensors) {
    require(tensor.layout() == at::kStrided, call, "only works with dense tensors");
  }
}

void requireType(const Call& call, const at::Tensor& tensor, const at::Tensor& model) {
  if (!tensor.options().type_equal(model.options())) {
    require(false, call, "invalid tensor type: ", spell(tensor), " on ", tensor.device(),
            " does not match ", spell(model), " on ", model.device());
  }
}

void requireAlike(const Call& call, at::TensorList tensors, const at::Tensor& model) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    requireType(call, tensors[i], model);
    require(tensors[i].sizes() == model.sizes(), call, "invalid tensor size at index ", i,
            " (expected ", model.sizes(), ", got ", tensors[i].sizes(), ")");
  }
}

/// `whole` must be `count` of `part`. Gloo wants them joined along the first dimension.
void requireMultiple(const Call& call, const at::Tensor& whole, const at::Tensor& part,
                     std::size_t count, bool alongFirst) {
  requireDense(call, {whole, part});
  requireType(call, whole, part);
  const auto times = static_cast<std::int64_t>(count);
  const bool fits = alongFirst ? part.dim() > 0 && whole.dim() == part.dim() &&
                                     whole.size(0) == part.size(0) * times &&
                                     whole.sizes().slice(1) == part.sizes().slice(1)
                               : whole.numel() == part.numel() * times;
  require(fits, call, "invalid tensor size: ", whole.sizes(), " is not ", count, " tensors of ",
          part.sizes(), alongFirst ? " joined along dimension 0" : "");
}

void requireSameLayout(Call& call, const TensorSpec& input, const TensorSpec& output) {
  if (input.order != output.order && input.numel() != 0 && output.numel() != 0) {
    noteLayoutsDiffer(call, input, output);
  }
}

}  // namespace

Rank Describer::rootOf(const Call& call, std::int64_t root) const {
  require(root >= 0 && std::cmp_less(root, members_.size()), call, "invalid root rank: ", root,
          "; the group has ", members_.size(), " ranks");
  return members_[static_cast<std::size_t>(root)];
}

void Describer::requirePerMember(const Call& call, std::size_t count, const char* list) const {
  require(count == members_.size(), call, "invalid ", list, " tensor list: expected length ",
          members_.size(), ", the size of the group, but got ", count);
}

TensorSpec Describer::inPlace(Call& call, const at::Tensor& tensor) const {
  return gloo() ? readAsItLies(call, tensor, "Gloo") : clonedSpec(tensor);
}

TensorSpec Describer::copiedByGloo(Call& call, const at::Tensor& tensor) const {
  return gloo() ? specOf(tensor) : inPlace(call, tensor);
}

Call Describer::inPlaceCall(Op op, List tensors) const {
  Call call{.op = op};
  require(!tensors.empty(), call, "requires a non-empty tensor list");
  require(tensors.size() == 1 || op != Op::Reduce, call, "requires a single-element tensor list");
  requireAlike(call, tensors, tensors.front());
  for (const at::Tensor& tensor : tensors) {
    call.tensors.push_back(inPlace(call, tensor));
  }
  if (members_.size() == 1 && tensors.size() == 1) {
    call.flaw.why.clear();  // Nothing is moved.
  }
  return call;
}

Call Describer::allReduce(List tensors, const c10d::ReduceOp& op) const {
  Call call = inPlaceCall(Op::AllReduce, tensors);
  require(!gloo() || !tensors.front().is_sparse() || op.op_ == c10d::ReduceOp::SUM, call,
          "unsupported reduction operation: sparse tensors only work with ReduceOp.SUM");
  call.form.perRank =
      tensors.size() > 1;  // These are summed with each other, unlike coalesced ones.
  return call;
}

Call Describer::allReduceCoalesced(List tensors) const {
  Call call{.op = Op::AllReduceCoalesced};
  requireDense(call, tensors);
  for (const at::Tensor& tensor : tensors) {
    requireType(call, tensor, !gloo() ? tensor : tensors.front());
    call.tensors.push_back(copiedByGloo(call, tensor));
  }
  return call;
}

Call Describer::rooted(const Operands& operands) const {
  Call call = inPlaceCall(operands.op, operands.inputs);
  requireDense(call, operands.inputs);
  require(operands.rootTensor >= 0 && std::cmp_less(operands.rootTensor, operands.inputs.size()),
          call, "invalid root tensor: ", operands.rootTensor);
  call.peer = rootOf(call, *operands.peer);
  return call;
}

Call Describer::allGather(Lists outputs, List inputs) const {
  Call call{.op = Op::AllGather};
  requireDense(call, inputs);
  require(outputs.size() == inputs.size(), call,
          "requires input and output tensor lists of the same length");
  requireAlike(call, inputs, inputs.front());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(outputs[i].size() == members_.size() * inputs.size(), call,
            "invalid output tensor list: expected length ", members_.size() * inputs.size(),
            ", one for each rank, but got ", outputs[i].size());
    if (gloo()) {
      requireAlike(call, outputs[i], inputs.front());
    }
    call.tensors.push_back(copiedByGloo(call, inputs[i]));
  }
  if (uneven(outputs.front())) {
    call.form.perRank = true;
    call.tensors.clear();
    for (const at::Tensor& output : outputs.front()) {
      call.tensors.push_back(inPlace(call, output));
    }
    if (!partsFit(clonedSpec(inputs.front()), call.tensors[index_])) {
      call.flaw.why =
          cat("the input is ", spell(clonedSpec(inputs.front())),
              ", but this rank's place in the output list is ", spell(call.tensors[index_]));
    }
  }
  return call;
}

Call Describer::allGatherCoalesced(Lists outputs, List inputs) const {
  Call call{.op = Op::AllGatherCoalesced};
  requireDense(call, inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    call.tensors.push_back(copiedByGloo(call, inputs[i]));
    if (gloo()) {
      requirePerMember(call, outputs.size(), "output");
      for (const Tensors& list : outputs) {
        require(list.size() == inputs.size(), call, "invalid output size: expected length ",
                inputs.size(), ", got ", list.size());
        requireAlike(call, list[i], inputs[i]);
      }
    }
  }
  return call;
}

Call Describer::allGatherIntoTensor(Op op, List outputs, List inputs) const {
  Call call{.op = op};
  require(outputs.size() == inputs.size(), call, "requires as many outputs as inputs");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (gloo()) {
      requireMultiple(call, outputs[i], inputs[i], members_.size(), true);
    }
    call.tensors.push_back(copiedByGloo(call, inputs[i]));
    call.form.whole.push_back(copiedByGloo(call, outputs[i]));
  }
  return call;
}

void Describer::requireRootList(Call& call, Lists lists, const at::Tensor& own) const {
  const char* side = call.op == Op::Gather ? "output" : "input";
  if (call.peer != members_[index_]) {
    require(lists.empty() || !gloo(), call, "requires an empty ", side,
            " list on ranks other than the root");
    return;
  }
  require(lists.size() == 1, call, "requires a single ", side, " list on the root");
  requirePerMember(call, lists.front().size(), side);
  requireAlike(call, lists.front(), own);
  for (const at::Tensor& tensor : lists.front()) {
    if (call.op == Op::Scatter) {
      requireSameLayout(call, inPlace(call, tensor), call.tensors.front());
    } else {
      requireSameLayout(call, call.tensors.front(), copiedByGloo(call, tensor));
    }
  }
}

Call Describer::gather(Lists outputs, List inputs, std::int64_t root) const {
  Call call{.op = Op::Gather};
  requireDense(call, inputs);
  require(inputs.size() == 1, call, "requires a single-element input tensor list");
  call.peer = rootOf(call, root);
  call.tensors = {copiedByGloo(call, inputs.front())};
  requireRootList(call, outputs, inputs.front());
  return call;
}

Call Describer::gatherIntoTensor(const at::Tensor& output, const at::Tensor& input,
                                 std::int64_t root) const {
  Call call{.op = Op::GatherIntoTensor};
  call.peer = rootOf(call, root);
  call.tensors = {copiedByGloo(call, input)};
  if (call.peer == members_[index_]) {
    requireMultiple(call, output, input, members_.size(), false);
  }
  return call;
}

Call Describer::scatter(List outputs, Lists inputs, std::int64_t root) const {
  Call call{.op = Op::Scatter};
  requireDense(call, outputs);
  require(outputs.size() == 1, call, "requires a single-element output tensor list");
  call.peer = rootOf(call, root);
  call.tensors = {inPlace(call, outputs.front())};
  requireRootList(call, inputs, outputs.front());
  return call;
}

Call Describer::reduceScatter(List outputs, Lists inputs) const {
  Call call{.op = Op::ReduceScatter};
  requireDense(call, outputs);
  require(outputs.size() == 1 && inputs.size() == 1, call,
          "requires one output and one input list");
  const Tensors& list = inputs.front();
  requirePerMember(call, list.size(), "input");
  const TensorSpec output = inPlace(call, outputs.front());
  // Gloo runs one all_reduce for each member: on the output for its own, on a clone for the others.
  call.form.perRank = gloo() || uneven(list);
  if (!call.form.perRank) {
    call.tensors = {output};
    return call;
  }
  for (const at::Tensor& tensor : list) {
    call.tensors.push_back(gloo() ? clonedSpec(tensor) : inPlace(call, tensor));
  }
  if (gloo()) {
    requireAlike(call, outputs, list[index_]);
  }
  call.tensors[index_] = output;
  if (members_.size() == 1) {
    call.flaw.why.clear();
  }
  return call;
}

Call Describer::reduceScatterTensor(Op op, List outputs, List inputs) const {
  Call call{.op = op};
  require(outputs.size() == inputs.size(), call, "requires as many outputs as inputs");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (gloo()) {
      requireMultiple(call, inputs[i], outputs[i], members_.size(), true);
    }
    // What is summed is the input, or on Gloo its clone, so that is whose layout must agree.
    call.form.whole.push_back(gloo() ? clonedSpec(inputs[i]) : inPlace(call, inputs[i]));
    call.tensors.push_back(copiedByGloo(call, outputs[i]));
    call.tensors.back().order = std::exchange(call.form.whole.back().order, {});
  }
  return call;
}

Call Describer::allToAll(List outputs, List inputs) const {
  Call call{.op = Op::AllToAll};
  requirePerMember(call, inputs.size(), "input");
  requirePerMember(call, outputs.size(), "output");
  requireDense(call, inputs);
  requireDense(call, outputs);
  if (gloo()) {
    requireAlike(call, inputs, inputs.front());
    requireAlike(call, outputs, inputs.front());
    call.tensors = {specOf(inputs.front())};
    return call;
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    call.form.sends.push_back(inPlace(call, inputs[i]));
    call.form.recvs.push_back(inPlace(call, outputs[i]));
  }
  return call;
}

TensorSpecs Describer::parts(Call& call, const at::Tensor& tensor, at::IntArrayRef splits) const {
  requireDense(call, tensor);
  require(tensor.dim() > 0, call, "cannot split a tensor with no dimensions");
  const auto count = static_cast<std::int64_t>(members_.size());
  const std::int64_t rows = tensor.size(0);
  if (splits.empty()) {
    require(rows % count == 0, call,
            "the tensor's dim 0 does not divide equally across group size: ", rows, " rows for ",
            count, " ranks");
  } else {
    require(splits.size() == members_.size(), call, "the number of tensor splits, ", splits.size(),
            ", is not equal to group size, ", count);
    require(std::ranges::min(splits) >= 0 && std::reduce(splits.begin(), splits.end()) == rows,
            call, "the split sizes ", splits, " do not add up to dim 0 size, ", rows);
  }
  TensorSpecs list =
      rowsForEach(call, inPlace(call, tensor), tensor.strides(), splits, members_.size());
  if (!gloo()) {
    call.flaw.why.clear();  // It is not known how the backend reads them.
  }
  return list;
}

Call Describer::allToAllSingle(const Operands& operands) const {
  const at::Tensor& input = operands.inputs.front();
  const at::Tensor& output = operands.outputs.front();
  Call call{.op = Op::AllToAllSingle};
  call.form.sends = parts(call, input, operands.inputSplits);
  call.form.recvs = parts(call, output, operands.outputSplits);
  call.form.whole = {specOf(input)};
  if (gloo()) {
    TORCH_CHECK_VALUE(input.is_contiguous(input.suggest_memory_format()),
                      "all_to_all_single: Tensors must be contiguous");
    require(!operands.inputSplits.empty() || !operands.outputSplits.empty() ||
                input.nbytes() == output.nbytes(),
            call, "with no split sizes, the input ", input.sizes(), " and the output ",
            output.sizes(), " must have the same size");
  }
  return call;
}

Call Describer::transfer(const Operands& operands) const {
  Call call{.op = operands.op, .tag = operands.tag};
  const List tensors = operands.op == Op::Send ? operands.inputs : operands.outputs;
  const std::optional<std::int64_t> peer = operands.peer;
  requireDense(call, tensors);
  require(tensors.size() == 1, call, "takes a single tensor");
  if (gloo()) {
    require(tensors.front().is_contiguous(), call, "the input tensor has to be contiguous");
    require(call.tag >= 0, call, "the tag must be nonnegative");
    require(peer != static_cast<std::int64_t>(index_), call,
            "Gloo cannot pass a message to the same rank");
  }
  if (peer) {
    require(*peer >= 0 && std::cmp_less(*peer, members_.size()), call, "invalid rank: ", *peer,
            "; the group has ", members_.size(), " ranks");
    call.peer = members_[static_cast<std::size_t>(*peer)];
  }
  call.tensors = {clonedSpec(tensors.front())};
  return call;
}

Call Describer::describe(const Operands& given) const {
  switch (given.op) {
    case Op::AllReduce:
      return allReduce(given.inputs, *given.reduction);
    case Op::AllReduceCoalesced:
      return allReduceCoalesced(given.inputs);
    case Op::Broadcast:
    case Op::Reduce:
      return rooted(given);
    case Op::AllGather:
      return allGather(given.outputLists, given.inputs);
    case Op::AllGatherCoalesced:
      return allGatherCoalesced(given.outputLists, given.inputs);
    case Op::AllGatherIntoTensor:
    case Op::AllGatherIntoTensorCoalesced:
      return allGatherIntoTensor(given.op, given.outputs, given.inputs);
    case Op::Gather:
      return gather(given.outputLists, given.inputs, *given.peer);
    case Op::GatherIntoTensor:
      return gatherIntoTensor(given.outputs.front(), given.inputs.front(), *given.peer);
    case Op::Scatter:
      return scatter(given.outputs, given.inputLists, *given.peer);
    case Op::ReduceScatter:
      return reduceScatter(given.outputs, given.inputLists);
    case Op::ReduceScatterTensor:
    case Op::ReduceScatterTensorCoalesced:
      return reduceScatterTensor(given.op, given.outputs, given.inputs);
    case Op::AllToAll:
      return allToAll(given.outputs, given.inputs);
    case Op::AllToAllSingle:
      return allToAllSingle(given);
    case Op::Send:
    case Op::Recv:
      return transfer(given);
    case Op::Barrier:
    case Op::MonitoredBarrier:
    case Op::NewGroup:
    case Op::SplitGroup:
    case Op::SplittingNewGroup:
    case Op::Unreduced:
      break;
  }
  return {.op = given.op};
}

}  // namespace checked_nccl
