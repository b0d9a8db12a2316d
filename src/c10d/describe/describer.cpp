#include "c10d/describe/describer.hpp"

#include <algorithm>
#include <numeric>

#include "c10d/describe/tensor_spec.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

class HostDescriber final : public Describer {
 public:
  using Describer::Describer;

  Call build() && {
    dispatch();
    return std::move(call_);
  }

 private:
  template <typename... Parts>
  void require(bool condition, const Parts&... message) {
    if (!condition) {
      throw Malformed(cat(info(call_.op).name, ": ", message...));
    }
  }

  void requireDense(at::TensorList tensors) {
    require(!tensors.empty(), "requires a non-empty tensor list");
    for (const at::Tensor& tensor : tensors) {
      require(tensor.layout() == at::kStrided, "only works with dense tensors");
    }
  }

  void requireType(const at::Tensor& tensor, const at::Tensor& model) {
    if (!tensor.options().type_equal(model.options())) {
      require(false, "invalid tensor type: ", spell(tensor), " on ", tensor.device(),
              " does not match ", spell(model), " on ", model.device());
    }
  }

  void requireAlike(at::TensorList tensors, const at::Tensor& model) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      requireType(tensors[i], model);
      require(tensors[i].sizes() == model.sizes(), "invalid tensor size at index ", i,
              " (expected ", model.sizes(), ", got ", tensors[i].sizes(), ")");
    }
  }

  /// `whole` must hold `count` times `part`. Gloo wants the parts joined along the first dimension.
  void requireMultiple(const at::Tensor& whole, const at::Tensor& part, std::size_t count,
                       bool alongFirst) {
    requireDense({whole, part});
    requireType(whole, part);
    const auto times = static_cast<std::int64_t>(count);
    const bool fits = alongFirst ? part.dim() > 0 && whole.dim() == part.dim() &&
                                       whole.size(0) == part.size(0) * times &&
                                       whole.sizes().slice(1) == part.sizes().slice(1)
                                 : whole.numel() == part.numel() * times;
    require(fits, "invalid tensor size: ", whole.sizes(), " is not ", count, " tensors of ",
            part.sizes(), alongFirst ? " joined along dimension 0" : "");
  }

  void requireSameLayout(const TensorSpec& input, const TensorSpec& output) {
    if (input.order != output.order && input.numel() != 0 && output.numel() != 0) {
      noteLayoutsDiffer(call_, input, output);
    }
  }

  void setPeer(std::int64_t peer) {
    require(peer >= 0 && std::cmp_less(peer, members_.size()),
            given_.p2p() ? "invalid rank: " : "invalid root rank: ", peer, "; the group has ",
            members_.size(), " ranks");
    call_.peer = members_[static_cast<std::size_t>(peer)];
  }

  void requirePerMember(std::size_t count, const char* list) {
    require(count == members_.size(), "invalid ", list, " tensor list: expected length ",
            members_.size(), ", the size of the group, but got ", count);
  }

  /// For a tensor whose memory the backend reads or writes directly.
  TensorSpec inPlace(const at::Tensor& tensor) {
    return gloo_ ? readAsItLies(call_, tensor, "Gloo") : clonedSpec(tensor);
  }

  /// For a tensor that Gloo copies element by element, and that other backends use in place.
  TensorSpec copiedByGloo(const at::Tensor& tensor) {
    return gloo_ ? specOf(tensor) : inPlace(tensor);
  }

  void inPlaceCall(List tensors) override {
    require(!tensors.empty(), "requires a non-empty tensor list");
    require(tensors.size() == 1 || given_.op != Op::Reduce,
            "requires a single-element tensor list");
    requireAlike(tensors, tensors.front());
    for (const at::Tensor& tensor : tensors) {
      call_.tensors.push_back(inPlace(tensor));
    }
    if (members_.size() == 1 && tensors.size() == 1) {
      call_.argumentError.why.clear();  // Nothing is moved.
    }
    if (given_.op != Op::AllReduce) {
      requireDense(tensors);
      require(given_.rootTensor >= 0 && std::cmp_less(given_.rootTensor, tensors.size()),
              "invalid root tensor: ", given_.rootTensor);
      return setPeer(*given_.peer);
    }
    require(!gloo_ || !tensors.front().is_sparse() || given_.reduction->op_ == c10d::ReduceOp::SUM,
            "unsupported reduction operation: sparse tensors only work with ReduceOp.SUM");
    // Several tensors are summed with each other, unlike coalesced ones.
    call_.form.perRank = tensors.size() > 1;
  }

  void allReduceCoalesced(List tensors) override {
    requireDense(tensors);
    for (const at::Tensor& tensor : tensors) {
      requireType(tensor, !gloo_ ? tensor : tensors.front());
      call_.tensors.push_back(copiedByGloo(tensor));
    }
  }

  void allGather(Lists outputs, List inputs) override {
    requireDense(inputs);
    require(outputs.size() == inputs.size(),
            "requires input and output tensor lists of the same length");
    requireAlike(inputs, inputs.front());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      require(outputs[i].size() == members_.size() * inputs.size(),
              "invalid output tensor list: expected length ", members_.size() * inputs.size(),
              ", one for each rank, but got ", outputs[i].size());
      if (gloo_) {
        requireAlike(outputs[i], inputs.front());
      }
      call_.tensors.push_back(copiedByGloo(inputs[i]));
    }
    if (uneven(outputs.front())) {
      call_.form.perRank = true;
      call_.tensors.clear();
      for (const at::Tensor& output : outputs.front()) {
        call_.tensors.push_back(inPlace(output));
      }
      if (!partsFit(clonedSpec(inputs.front()), call_.tensors[index_])) {
        call_.argumentError.why =
            cat("the input is ", spell(clonedSpec(inputs.front())),
                ", but this rank's place in the output list is ", spell(call_.tensors[index_]));
      }
    }
  }

  void allGatherCoalesced(Lists outputs, List inputs) override {
    requireDense(inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      call_.tensors.push_back(copiedByGloo(inputs[i]));
      if (gloo_) {
        requirePerMember(outputs.size(), "output");
        for (const Tensors& list : outputs) {
          require(list.size() == inputs.size(), "invalid output size: expected length ",
                  inputs.size(), ", got ", list.size());
          requireAlike(list[i], inputs[i]);
        }
      }
    }
  }

  void flat(List wholes, List parts, bool gathers) override {
    require(wholes.size() == parts.size(), "requires as many outputs as inputs");
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (gloo_) {
        requireMultiple(wholes[i], parts[i], members_.size(), true);
      }
      call_.tensors.push_back(copiedByGloo(parts[i]));
      call_.form.whole.push_back(gathers ? copiedByGloo(wholes[i]) : clonedSpec(wholes[i]));
      if (!gathers) {  // What is summed is the input, or on Gloo its clone, so its layout must
                       // agree.
        call_.tensors.back().order = std::exchange(call_.form.whole.back().order, {});
      }
    }
  }

  void rooted(Lists lists, List owned, bool gathers) override {
    const char* side = gathers ? "output" : "input";
    requireDense(owned);
    require(owned.size() == 1, "requires a single-element ", gathers ? "input" : "output",
            " tensor list");
    setPeer(*given_.peer);
    const at::Tensor& own = owned.front();
    call_.tensors = {gathers ? copiedByGloo(own) : inPlace(own)};
    if (!isRoot()) {
      require(lists.empty() || !gloo_, "requires an empty ", side,
              " list on ranks other than the root");
      return;
    }
    require(lists.size() == 1, "requires a single ", side, " list on the root");
    requirePerMember(lists.front().size(), side);
    requireAlike(lists.front(), own);
    for (const at::Tensor& tensor : lists.front()) {
      if (!gathers) {
        requireSameLayout(inPlace(tensor), call_.tensors.front());
      } else {
        requireSameLayout(call_.tensors.front(), copiedByGloo(tensor));
      }
    }
  }

  void gatherIntoTensor(const at::Tensor& output, const at::Tensor& input) override {
    setPeer(*given_.peer);
    call_.tensors = {copiedByGloo(input)};
    if (isRoot()) {
      requireMultiple(output, input, members_.size(), false);
    }
  }

  void reduceScatter(List outputs, Lists inputs) override {
    requireDense(outputs);
    require(outputs.size() == 1 && inputs.size() == 1, "requires one output and one input list");
    const Tensors& list = inputs.front();
    requirePerMember(list.size(), "input");
    const TensorSpec output = inPlace(outputs.front());
    // Gloo runs one all_reduce for each member: on the output for its own, on a clone for the
    // others.
    call_.form.perRank = gloo_ || uneven(list);
    if (!call_.form.perRank) {
      call_.tensors = {output};
      return;
    }
    for (const at::Tensor& tensor : list) {
      call_.tensors.push_back(gloo_ ? clonedSpec(tensor) : inPlace(tensor));
    }
    if (gloo_) {
      requireAlike(outputs, list[index_]);
    }
    call_.tensors[index_] = output;
    if (members_.size() == 1) {
      call_.argumentError.why.clear();
    }
  }

  void allToAll(List outputs, List inputs) override {
    requirePerMember(inputs.size(), "input");
    requirePerMember(outputs.size(), "output");
    requireDense(inputs);
    requireDense(outputs);
    if (gloo_) {
      requireAlike(inputs, inputs.front());
      requireAlike(outputs, inputs.front());
      call_.tensors = {specOf(inputs.front())};
      return;
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      call_.form.sends.push_back(inPlace(inputs[i]));
      call_.form.recvs.push_back(inPlace(outputs[i]));
    }
  }

  TensorSpecs parts(const at::Tensor& tensor, at::IntArrayRef splits) {
    requireDense(tensor);
    require(tensor.dim() > 0, "cannot split a tensor with no dimensions");
    const auto count = static_cast<std::int64_t>(members_.size());
    const std::int64_t rows = tensor.size(0);
    if (splits.empty()) {
      require(rows % count == 0,
              "the tensor's dim 0 does not divide equally across group size: ", rows, " rows for ",
              count, " ranks");
    } else {
      require(splits.size() == members_.size(), "the number of tensor splits, ", splits.size(),
              ", is not equal to group size, ", count);
      require(std::ranges::min(splits) >= 0 && std::reduce(splits.begin(), splits.end()) == rows,
              "the split sizes ", splits, " do not add up to dim 0 size, ", rows);
    }
    TensorSpecs list =
        rowsForEach(call_, inPlace(tensor), tensor.strides(), splits, members_.size());
    if (!gloo_) {
      call_.argumentError.why.clear();  // It is not known how the backend reads them.
    }
    return list;
  }

  void allToAllSingle(const at::Tensor& output, const at::Tensor& input) override {
    call_.form.sends = parts(input, given_.inputSplits);
    call_.form.recvs = parts(output, given_.outputSplits);
    call_.form.whole = {specOf(input)};
    if (gloo_) {
      TORCH_CHECK_VALUE(input.is_contiguous(input.suggest_memory_format()),
                        "all_to_all_single: Tensors must be contiguous");
      require(!given_.inputSplits.empty() || !given_.outputSplits.empty() ||
                  input.nbytes() == output.nbytes(),
              "with no split sizes, the input ", input.sizes(), " and the output ", output.sizes(),
              " must have the same size");
    }
  }

  void p2p(List tensors) override {
    call_.tag = given_.tag;
    const std::optional<std::int64_t> peer = given_.peer;
    requireDense(tensors);
    require(tensors.size() == 1, "takes a single tensor");
    if (gloo_) {
      require(tensors.front().is_contiguous(), "the input tensor has to be contiguous");
      require(call_.tag >= 0, "the tag must be nonnegative");
      require(peer != static_cast<std::int64_t>(index_),
              "Gloo cannot pass a message to the same rank");
    }
    if (peer) {
      setPeer(*peer);
    }
    call_.tensors = {clonedSpec(tensors.front())};
  }

  const bool gloo_ = backendRules_ == BackendRules::Gloo;
};

}  // namespace

void Describer::dispatch() {
  const List inputs = given_.inputs;
  const List outputs = given_.outputs;
  switch (given_.op) {
    case Op::AllReduce:
    case Op::Broadcast:
    case Op::Reduce:
      return inPlaceCall(inputs);
    case Op::AllReduceCoalesced:
      return allReduceCoalesced(inputs);
    case Op::AllGather:
      return allGather(given_.outputLists, inputs);
    case Op::AllGatherCoalesced:
      return allGatherCoalesced(given_.outputLists, inputs);
    case Op::AllGatherIntoTensor:
    case Op::AllGatherIntoTensorCoalesced:
      return flat(outputs, inputs, true);
    case Op::ReduceScatter:
      return reduceScatter(outputs, given_.inputLists);
    case Op::ReduceScatterTensor:
    case Op::ReduceScatterTensorCoalesced:
      return flat(inputs, outputs, false);
    case Op::Gather:
      return rooted(given_.outputLists, inputs, true);
    case Op::GatherIntoTensor:
      return gatherIntoTensor(outputs.front(), inputs.front());
    case Op::Scatter:
      return rooted(given_.inputLists, outputs, false);
    case Op::AllToAll:
      return allToAll(outputs, inputs);
    case Op::AllToAllSingle:
      return allToAllSingle(outputs.front(), inputs.front());
    case Op::Send:
    case Op::Recv:
      return p2p(given_.op == Op::Send ? inputs : outputs);
    default:  // The others have no tensors.
      return;
  }
}

Call describeForHost(const Operands& operands, BackendRules backendRules, const Ranks& members,
                     std::size_t index) {
  return HostDescriber(operands, backendRules, members, index).build();
}

}  // namespace checked_nccl
