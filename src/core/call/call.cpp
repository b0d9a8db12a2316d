#include "core/call/call.hpp"

#include <algorithm>
#include <array>
#include <iterator>

#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

constexpr std::array<OpInfo, kOpCount> kOps = {{
    {"all_reduce", Op::AllReduce, false, ""},
    {"all_reduce_coalesced", Op::AllReduce, false, ""},
    {"broadcast", Op::Broadcast, true, "src"},
    {"reduce", Op::Reduce, true, "dst"},
    {"all_gather", Op::AllGather, false, ""},
    {"all_gather_into_tensor", Op::AllGather, false, ""},
    {"all_gather_coalesced", Op::AllGather, false, ""},
    {"all_gather_into_tensor_coalesced", Op::AllGather, false, ""},
    {"gather", Op::Gather, true, "dst"},
    {"gather_into_tensor", Op::GatherIntoTensor, true, "dst"},
    {"scatter", Op::Scatter, true, "src"},
    {"reduce_scatter", Op::ReduceScatter, false, ""},
    {"reduce_scatter_tensor", Op::ReduceScatter, false, ""},
    {"reduce_scatter_tensor_coalesced", Op::ReduceScatter, false, ""},
    {"all_to_all", Op::AllToAll, false, ""},
    {"all_to_all_single", Op::AllToAllSingle, false, ""},
    {"barrier", Op::Barrier, true, ""},
    {"monitored_barrier", Op::MonitoredBarrier, true, ""},
    {"new_group", Op::NewGroup, true, ""},
    {"split_group", Op::SplitGroup, true, ""},
    {"new_group", Op::SplitGroup, true, ""},
    {"DDP", Op::Unreduced, true, ""},
    {"send", Op::Send, true, "dst"},
    {"recv", Op::Recv, true, "src"},
}};

std::vector<std::int64_t> squeezed(const TensorSpec& tensor) {
  std::vector<std::int64_t> shape;
  std::copy_if(tensor.shape.begin(), tensor.shape.end(), std::back_inserter(shape),
               [](auto size) { return size != 1; });
  return shape;
}

// Keep in step with the digests in vote.cpp; a property test holds the two together.
Field difference(const TensorSpec& a, const TensorSpec& b, bool flatFits) {
  if (a.sparseDims != b.sparseDims) {
    return Field::Sparsity;
  }
  if (a.sparseDims >= 0 ? a.shape != b.shape : a.numel() != b.numel()) {
    return Field::Shape;
  }
  if (a.numel() == 0) {
    return Field::None;
  }
  if (a.dtype != b.dtype) {
    return Field::Dtype;
  }
  if (!flatFits && squeezed(a) != squeezed(b)) {
    return Field::Shape;
  }
  return a.order == b.order ? Field::None : Field::Layout;
}

Field difference(const TensorSpecs& a, const TensorSpecs& b) {
  if (a.size() != b.size()) {
    return Field::Count;
  }
  const auto flat = [](const TensorSpecs& tensors) {
    return std::all_of(tensors.begin(), tensors.end(), [](auto& t) { return t.shape.size() == 1; });
  };
  const bool flatFits = flat(a) || flat(b);
  Field first = Field::None;
  for (std::size_t i = 0; i < a.size(); ++i) {
    first = std::min(first, difference(a[i], b[i], flatFits));
  }
  return first;
}

std::string layoutName(const TensorSpec& tensor) {
  if (tensor.order == std::vector{1, 0}) {
    return "transposed";
  }
  if (tensor.shape.size() == 4 && tensor.order == std::vector{0, 2, 3, 1}) {
    return "channels_last";
  }
  return "dim_order=" + bracketed(tensor.order);
}

/// Builds a Spelling piece by piece, and remembers where the marked field went.
class Speller {
 public:
  explicit Speller(Field marked) : marked_(marked) {}

  void write(std::string_view text, Field field = Field::None) {
    if (field != Field::None && field == marked_) {
      if (spelling_.markLength == 0) {
        spelling_.markStart = spelling_.text.size();
      }
      spelling_.markLength = spelling_.text.size() + text.size() - spelling_.markStart;
    }
    spelling_.text += text;
  }

  void argument(std::string_view text, Field field = Field::None) {
    write(spelling_.text.ends_with('(') ? "" : ", ");
    write(text, field);
  }

  void tensor(const TensorSpec& tensor) {
    write(tensor.dtype, Field::Dtype);
    write(bracketed(tensor.shape), Field::Shape);
    if (tensor.sparseDims >= 0) {
      write(cat(" sparse(sparse_dim=", tensor.sparseDims, ")"), Field::Sparsity);
    }
    if (!tensor.order.empty()) {
      write(" ");
      write(layoutName(tensor), Field::Layout);
    }
  }

  void tensors(const TensorSpecs& list) {
    constexpr std::size_t kMostShown = 6;
    if (list.size() == 1) {
      tensor(list.front());
      return;
    }
    write("[", Field::Count);
    for (std::size_t i = 0; i < std::min(list.size(), kMostShown); ++i) {
      write(i == 0 ? "" : ", ");
      tensor(list[i]);
    }
    write(list.size() > kMostShown ? cat(", ... ", list.size(), " in all]") : "]", Field::Count);
  }

  Spelling take() { return std::move(spelling_); }

 private:
  Field marked_;
  Spelling spelling_;
};

std::string splitSizes(const TensorSpecs& parts) {
  std::vector<std::string> sizes;
  for (const TensorSpec& part : parts) {
    sizes.push_back(cat(part.shape.empty() ? 1 : part.shape.front()));
  }
  return "[" + joinSome(sizes, 8) + "]";
}

void spellTensors(const Call& call, Speller& out) {
  if (call.tensors.empty() && call.form.whole.empty()) {
    return;
  }
  out.argument("");
  if (call.tensors.empty() || call.form.whole.empty()) {
    out.tensors(call.form.whole.empty() ? call.tensors : call.form.whole);
    return;
  }
  const bool scatters = info(call.op).family == Op::ReduceScatter;
  Speller whole(Field::None);
  whole.tensors(call.form.whole);
  const std::string shown = whole.take().text;
  out.write(scatters ? shown + " -> " : "");
  out.tensors(call.tensors);
  out.write(scatters ? "" : " -> " + shown);
}

}  // namespace

const OpInfo& info(Op op) { return kOps.at(static_cast<std::size_t>(op)); }

std::int64_t TensorSpec::numel() const {
  std::uint64_t count = 1;  // Unsigned, as a peer's record may hold any sizes.
  for (const std::int64_t size : shape) {
    count *= static_cast<std::uint64_t>(size);
  }
  return static_cast<std::int64_t>(count);
}

std::string_view name(Field field) {
  constexpr std::array<std::string_view, 14> kNames = {
      "op",       "device", "members", "model",         "label",     "number of tensors",
      "sparsity", "dtype",  "shape",   "memory layout", "reduce op", "root",
      "form",     "nothing"};
  return kNames.at(static_cast<std::size_t>(field));
}

Field difference(const Call& a, const Call& b) {
  if (info(a.op).family != info(b.op).family) {
    return Field::Op;
  }
  if (a.creation.members != b.creation.members) {
    return Field::Members;
  }
  if (!std::ranges::equal(a.marks.parameters, b.marks.parameters, {}, &Parameter::spec,
                          &Parameter::spec)) {
    return Field::Model;
  }
  if (a.marks.label != b.marks.label && !a.marks.anyLabel && !b.marks.anyLabel) {
    return Field::Label;
  }
  if (a.form.perRank != b.form.perRank) {
    return a.op == b.op ? Field::Shape : Field::Op;
  }
  if (const Field field = difference(a.tensors, b.tensors); field != Field::None) {
    return field;
  }
  if (a.reduction.name != b.reduction.name) {
    return Field::Reduction;
  }
  if (a.peer != b.peer) {
    return Field::Root;
  }
  return a.form.piecewise == b.form.piecewise ? Field::None : Field::Form;
}

Field transferDifference(const Call& send, const Call& recv) {
  if (send.marks.unchecked || recv.marks.unchecked) {
    return Field::None;
  }
  // Labels are not compared: the two ends of a message are different steps of a program.
  return difference(send.tensors, recv.tensors);
}

bool partsFit(const TensorSpec& sent, const TensorSpec& expected) {
  return difference(sent, expected, true) == Field::None;
}

Spelling spell(const Call& call, Field marked) {
  const OpInfo& op = info(call.op);
  if (call.op == Op::Unreduced) {
    return {.text = "ended backward() with gradients unreduced"};
  }
  Speller out(marked);
  out.write(op.name, marked == Field::Form ? Field::Form : Field::Op);
  out.write("(");
  if (call.op == Op::NewGroup || op.family == Op::SplitGroup) {
    std::vector<std::string> members;
    for (const Rank member :
         call.op == Op::NewGroup ? call.creation.members : call.creation.child) {
      members.push_back(cat(member));
    }
    out.argument("[" + joinSome(members, 16) + "]", Field::Members);
  }
  spellTensors(call, out);
  if (!call.form.sends.empty()) {
    out.argument("sends " + splitSizes(call.form.sends));
    out.argument("receives " + splitSizes(call.form.recvs));
  }
  if (!call.reduction.name.empty()) {
    out.argument(call.reduction.name +
                     (call.reduction.factor.empty() ? "" : "(" + call.reduction.factor + ")"),
                 Field::Reduction);
  }
  if (!op.peer.empty()) {
    out.argument(cat(op.peer, "=", call.peer == kAnyRank ? "any" : cat(call.peer)), Field::Root);
  }
  if (call.tag == kBatchTag) {
    out.argument("in a batch");
  } else if (isTransfer(call.op) && !call.onGpu) {
    out.argument(cat("tag=", call.tag));
  }
  if (!call.device.empty()) {
    out.argument(call.device, Field::Device);
  }
  if (!call.marks.label.empty() || marked == Field::Label) {
    out.argument(
        call.marks.label.empty() ? "no label" : cat("label=\"", printable(call.marks.label), "\""),
        Field::Label);
  }
  if (call.marks.unchecked) {
    out.argument("unchecked");
  }
  out.write(")");
  return out.take();
}

std::string spell(const TensorSpec& tensor) {
  Speller out(Field::None);
  out.tensor(tensor);
  return out.take().text;
}

}  // namespace checked_nccl
