#include "c10d/describe/describer.hpp"

#include <algorithm>
#include <numeric>

#include "c10d/describe/tensor_spec.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

/// Builds one Call.
class Description {
 public:
  Description(const Operands& given, Dialect dialect, const Ranks& members, std::size_t index)
      : given_(given),
        gloo_(dialect == Dialect::Gloo),
        members_(members),
        index_(index),
        call_{.op = given.op} {}

  Call build() && {
    dispatch();
    return std::move(call_);
  }

 private:
  using List = at::TensorList;
  using Lists = c10::ArrayRef<Tensors>;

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
            given_.transfer() ? "invalid rank: " : "invalid root rank: ", peer, "; the group has ",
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

  void inPlaceCall(List tensors) {
    require(!tensors.empty(), "requires a non-empty tensor list");
    require(tensors.size() == 1 || given_.op != Op::Reduce,
            "requires a single-element tensor list");
    requireAlike(tensors, tensors.front());
    for (const at::Tensor& tensor : tensors) {
      call_.tensors.push_back(inPlace(tensor));
    }
    if (members_.size() == 1 && tensors.size() == 1) {
      call_.flaw.why.clear();  // Nothing is moved.
    }
  }

  void allReduce(List tensors, const c10d::ReduceOp& op) {
    inPlaceCall(tensors);
    require(!gloo_ || !tensors.front().is_sparse() || op.op_ == c10d::ReduceOp::SUM,
            "unsupported reduction operation: sparse tensors only work with ReduceOp.SUM");
    // Several tensors are summed with each other, unlike coalesced ones.
    call_.form.perRank = tensors.size() > 1;
  }

  void allReduceCoalesced(List tensors) {
    requireDense(tensors);
    for (const at::Tensor& tensor : tensors) {
      requireType(tensor, !gloo_ ? tensor : tensors.front());
      call_.tensors.push_back(copiedByGloo(tensor));
    }
  }

  void rooted() {
    inPlaceCall(given_.inputs);
    requireDense(given_.inputs);
    require(given_.rootTensor >= 0 && std::cmp_less(given_.rootTensor, given_.inputs.size()),
            "invalid root tensor: ", given_.rootTensor);
    setPeer(*given_.peer);
  }

  void allGather(Lists outputs, List inputs) {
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
        call_.flaw.why =
            cat("the input is ", spell(clonedSpec(inputs.front())),
                ", but this rank's place in the output list is ", spell(call_.tensors[index_]));
      }
    }
  }

  void allGatherCoalesced(Lists outputs, List inputs) {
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

  void allGatherIntoTensor(List outputs, List inputs) {
    require(outputs.size() == inputs.size(), "requires as many outputs as inputs");
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (gloo_) {
        requireMultiple(outputs[i], inputs[i], members_.size(), true);
      }
      call_.tensors.push_back(copiedByGloo(inputs[i]));
      call_.form.whole.push_back(copiedByGloo(outputs[i]));
    }
  }

  /// gather or scatter. `owned` holds this rank's share, and `lists` the root's list of all shares.
  void rootedList(Lists lists, List owned, bool gathers) {
    const char* side = gathers ? "output" : "input";
    requireDense(owned);
    require(owned.size() == 1, "requires a single-element ", gathers ? "input" : "output",
            " tensor list");
    setPeer(*given_.peer);
    const at::Tensor& own = owned.front();
    call_.tensors = {gathers ? copiedByGloo(own) : inPlace(own)};
    if (call_.peer != members_[index_]) {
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

  void gatherIntoTensor(const at::Tensor& output, const at::Tensor& input) {
    setPeer(*given_.peer);
    call_.tensors = {copiedByGloo(input)};
    if (call_.peer == members_[index_]) {
      requireMultiple(output, input, members_.size(), false);
    }
  }

  void reduceScatter(List outputs, Lists inputs) {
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
      call_.flaw.why.clear();
    }
  }

  void reduceScatterTensor(List outputs, List inputs) {
    require(outputs.size() == inputs.size(), "requires as many outputs as inputs");
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (gloo_) {
        requireMultiple(inputs[i], outputs[i], members_.size(), true);
      }
      // What is summed is the input, or on Gloo its clone, so that is whose layout must agree.
      call_.form.whole.push_back(gloo_ ? clonedSpec(inputs[i]) : inPlace(inputs[i]));
      call_.tensors.push_back(copiedByGloo(outputs[i]));
      call_.tensors.back().order = std::exchange(call_.form.whole.back().order, {});
    }
  }

  void allToAll(List outputs, List inputs) {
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
      call_.flaw.why.clear();  // It is not known how the backend reads them.
    }
    return list;
  }

  void allToAllSingle() {
    const at::Tensor& input = given_.inputs.front();
    const at::Tensor& output = given_.outputs.front();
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

  void transfer() {
    call_.tag = given_.tag;
    const List tensors = given_.op == Op::Send ? given_.inputs : given_.outputs;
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

  void dispatch() {
    switch (given_.op) {
      case Op::AllReduce:
        return allReduce(given_.inputs, *given_.reduction);
      case Op::AllReduceCoalesced:
        return allReduceCoalesced(given_.inputs);
      case Op::Broadcast:
      case Op::Reduce:
        return rooted();
      case Op::AllGather:
        return allGather(given_.outputLists, given_.inputs);
      case Op::AllGatherCoalesced:
        return allGatherCoalesced(given_.outputLists, given_.inputs);
      case Op::AllGatherIntoTensor:
      case Op::AllGatherIntoTensorCoalesced:
        return allGatherIntoTensor(given_.outputs, given_.inputs);
      case Op::Gather:
        return rootedList(given_.outputLists, given_.inputs, true);
      case Op::GatherIntoTensor:
        return gatherIntoTensor(given_.outputs.front(), given_.inputs.front());
      case Op::Scatter:
        return rootedList(given_.inputLists, given_.outputs, false);
      case Op::ReduceScatter:
        return reduceScatter(given_.outputs, given_.inputLists);
      case Op::ReduceScatterTensor:
      case Op::ReduceScatterTensorCoalesced:
        return reduceScatterTensor(given_.outputs, given_.inputs);
      case Op::AllToAll:
        return allToAll(given_.outputs, given_.inputs);
      case Op::AllToAllSingle:
        return allToAllSingle();
      case Op::Send:
      case Op::Recv:
        return transfer();
      default:  // The others have no tensors.
        return;
    }
  }

  const Operands& given_;
  const bool gloo_;
  const Ranks& members_;
  const std::size_t index_;
  Call call_;
};

}  // namespace

Call describeForHost(const Operands& operands, Dialect dialect, const Ranks& members,
                     std::size_t index) {
  return Description(operands, dialect, members, index).build();
}

}  // namespace checked_nccl
