#include "c10d/checks/value_probe.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "c10d/describe/held_tensors.hpp"

namespace checked_nccl {
namespace {

/// A weight times a longer word would lose that word's top bits.
constexpr std::size_t kMovedWord = 4;

template <typename Test>
bool allTensors(const Operands& operands, Test test) {
  const auto all = [&](at::TensorList list) { return std::ranges::all_of(list, test); };
  return all(operands.inputs) && all(operands.outputs) &&
         std::ranges::all_of(operands.inputLists, all) &&
         std::ranges::all_of(operands.outputLists, all);
}

bool checkable(const Operands& operands, BackendRules backendRules) {
  const Op op = operands.op;
  const bool several = operands.inputs.size() > 1 &&
                       (op == Op::AllReduce || op == Op::Broadcast || op == Op::AllGather);
  // We read tensors in logical order. So does a backend that copies them or works in place.
  const bool anyLayout = (backendRules == BackendRules::Gloo && op != Op::AllToAllSingle) ||
                         operands.inputs.data() == operands.outputs.data();
  return operands.sample() != nullptr && !several &&
         (op != Op::AllGatherCoalesced || backendRules == BackendRules::Gloo) &&
         allTensors(operands, [&](const at::Tensor& tensor) {
           return !tensor.defined() ||
                  (tensor.layout() == at::kStrided && !tensor.is_meta() && !tensor.is_quantized() &&
                   !tensor.is_conj() && !tensor.is_neg() && (anyLayout || tensor.is_contiguous()));
         });
}

std::optional<Arithmetic> arithmeticFor(const Operands& operands, std::size_t size) {
  const at::ScalarType type = operands.sample()->scalar_type();
  const std::optional<Element> element = elementOf(type);
  if (operands.reduction == nullptr || !element ||
      !allTensors(operands, [&](const at::Tensor& t) { return t.scalar_type() == type; })) {
    return std::nullopt;
  }
  Arithmetic arithmetic = arithmeticOf(*element);
  const c10d::ReduceOp& op = *operands.reduction;
  const std::optional<double> factor =
      op.op_ == c10d::ReduceOp::AVG ? 1.0 / static_cast<double>(size) : scalarPremultiplier(op);
  if (op.op_ != c10d::ReduceOp::SUM && (!factor || arithmetic.integerBits != 0)) {
    return std::nullopt;
  }
  arithmetic.factor = factor.value_or(1);
  return arithmetic;
}

}  // namespace

/// Says for each op which stretch of which tensor goes to or comes from whom.
class ValueProbe::Layout {
 public:
  Layout(const Ranks& members, std::size_t index) : members_(members), index_(index) {}

  /// Returns the inputs and the outputs. The forms of one family give the same parts.
  std::pair<Parts, Parts> of(const Operands& given, Rank root) const {
    const bool isRoot = root == members_[index_];
    switch (given.op) {
      case Op::Broadcast:
        return {isRoot ? whole(given.inputs) : Parts{},
                isRoot ? Parts{} : whole(given.outputs, root)};
      case Op::Reduce:
        return {whole(given.inputs), isRoot ? whole(given.outputs) : Parts{}};
      case Op::AllGather:
        return {whole(given.inputs), listed(given.outputLists.front())};
      case Op::AllGatherCoalesced:
        return {whole(given.inputs), nested(given.outputLists)};
      case Op::AllGatherIntoTensor:
      case Op::AllGatherIntoTensorCoalesced:
        return {whole(given.inputs), split(given.outputs)};
      case Op::Gather:
        return {whole(given.inputs, root), isRoot ? listed(given.outputLists.front()) : Parts{}};
      case Op::GatherIntoTensor:
        return {whole(given.inputs, root), isRoot ? split(given.outputs) : Parts{}};
      case Op::Scatter:
        return {isRoot ? listed(given.inputLists.front()) : Parts{}, whole(given.outputs, root)};
      case Op::ReduceScatter:
        return {salted(listed(given.inputLists.front())),
                salted(whole(given.outputs, members_[index_]))};
      case Op::ReduceScatterTensor:
      case Op::ReduceScatterTensorCoalesced:
        return {salted(split(given.inputs)), salted(whole(given.outputs, members_[index_]))};
      case Op::AllToAll:
        return {listed(given.inputs), listed(given.outputs)};
      case Op::AllToAllSingle:
        return {split(given.inputs, given.inputSplits), split(given.outputs, given.outputSplits)};
      default:  // An all_reduce, a send or a recv.
        return {whole(given.inputs, root), whole(given.outputs, root)};
    }
  }

 private:
  static Parts whole(at::TensorList tensors, Rank peer = kAnyRank) {
    Parts parts;
    for (const at::Tensor& tensor : tensors) {
      parts.push_back({tensor, 0, tensor.numel(), peer, parts.size()});
    }
    return parts;
  }

  Parts listed(at::TensorList tensors) const {
    Parts parts;
    for (const at::Tensor& tensor : tensors) {
      parts.push_back({tensor, 0, tensor.numel(), members_.at(parts.size())});
    }
    return parts;
  }

  Parts nested(c10::ArrayRef<Tensors> lists) const {
    Parts parts;
    for (std::size_t member = 0; member < lists.size(); ++member) {
      std::ranges::copy(whole(lists[member], members_.at(member)), std::back_inserter(parts));
    }
    return parts;
  }

  Parts split(at::TensorList tensors, at::IntArrayRef rows = {}) const {
    Parts parts;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::int64_t numel = tensors[i].numel();
      std::int64_t begin = 0;
      for (std::size_t member = 0; member < members_.size(); ++member) {
        const std::int64_t count = rows.empty() || numel == 0
                                       ? numel / static_cast<std::int64_t>(members_.size())
                                       : numel / tensors[i].size(0) * rows[member];
        parts.push_back({tensors[i], begin, count, members_[member], i});
        begin += count;
      }
    }
    return parts;
  }

  /// The shares of a reduce_scatter are sketched together, so each needs weights of its own.
  static Parts salted(Parts parts) {
    constexpr std::uint64_t kSaltsEach = 251;
    for (Part& part : parts) {
      part.salt += kSaltsEach * static_cast<std::uint64_t>(part.peer);
    }
    return parts;
  }

  const Ranks& members_;
  std::size_t index_;
};

std::unique_ptr<ValueProbe> ValueProbe::start(const Operands& operands, BackendRules backendRules,
                                              const Ranks& members, std::size_t index,
                                              const ValueChecks& checks, const Call& call) {
  if (call.options.unchecked || !call.argumentError.why.empty() || call.form.sharedSlots ||
      !checkable(operands, backendRules)) {
    return nullptr;
  }
  auto probe = std::make_unique<ValueProbe>();
  std::tie(probe->inputs_, probe->outputs_) = Layout(members, index).of(operands, call.peer);
  probe->moves_ = operands.reduction == nullptr;
  probe->inPlace_ = operands.inputs.data() == operands.outputs.data();
  probe->async_ = operands.async;
  probe->version_ = probe->version();
  ValueSummary& summary = probe->summary_;
  summary.checks = checks;
  summary.scaled = lossIsScaled();
  if (checks.finite || checks.result) {
    summary.arithmetic = arithmeticFor(operands, members.size());
  }
  if (summary.arithmetic) {
    summary.input = probe->sketch(probe->inputs_, false, summary.nonFiniteInput);
  }
  if (summary.nonFiniteInput.any() && call.purpose.phase == "backward") {
    summary.parameters = interpreter().nonFiniteGradients(call.purpose.model);
  }
  if (probe->moves_ && checks.result) {
    summary.sent = pieces(probe->inputs_);
  }
  Call checked = call;
  checked.valueCheck = call.op == Op::Send && checks.result ? summary.sent.front().checksum : 0;
  summary.call = std::make_shared<const Call>(std::move(checked));
  return probe;
}

void ValueProbe::forEach(const Parts& parts, FunctionRef<void(const Part&, const Span&)> visit) {
  const Part* previous = nullptr;
  at::Tensor contiguous;
  for (const Part& part : parts) {
    if (previous == nullptr || !previous->tensor.is_same(part.tensor)) {
      contiguous = part.tensor.is_contiguous() ? part.tensor : part.tensor.detach().contiguous();
    }
    previous = &part;
    visit(part, {contiguous, part.begin, part.count, part.salt});
  }
}

std::uint64_t ValueProbe::checksum(const Parts& parts) {
  Sketch total;
  std::uint64_t salt = 0;
  forEach(parts, [&](const Part&, const Span& span) {
    total.add(sketchWords({span.tensor, span.begin, span.count, salt++}, kMovedWord));
  });
  return total.checksum();
}

std::vector<Piece> ValueProbe::pieces(const Parts& parts) {
  std::map<Rank, Sketch> byPeer;
  forEach(parts, [&](const Part& part, const Span& span) {
    byPeer[part.peer].add(sketchWords(span, kMovedWord));
  });
  std::vector<Piece> pieces;
  for (const auto& [peer, sketch] : byPeer) {
    pieces.push_back({peer, sketch.checksum()});
  }
  return pieces;
}

Sketch ValueProbe::sketch(const Parts& parts, bool withWords, NonFinite& nonFinite) const {
  const bool integers = summary_.arithmetic->integerBits != 0;
  Sketch total;
  forEach(parts, [&](const Part&, const Span& span) {
    total.add(sketchValues(span, withWords || integers));
  });
  if (summary_.checks.finite && !summary_.scaled &&
      !std::ranges::all_of(total.sums, [](double sum) { return std::isfinite(sum); })) {
    forEach(parts, [&](const Part&, const Span& span) { countNonFinite(span, nonFinite); });
  }
  return total;
}

/// Backends do not count their own writes to the tensor of these ops, so any are the program's.
std::int64_t ValueProbe::version() const {
  const Parts& parts = inputs_.empty() ? outputs_ : inputs_;
  const bool telling =
      async_ && inPlace_ && parts.size() == 1 && !parts.front().tensor.is_inference();
  return telling ? parts.front().tensor._version() : 0;
}

void ValueProbe::pin() {
  for (Parts* parts : {&inputs_, &outputs_}) {
    at::Tensor original;
    at::Tensor own;
    for (Part& part : *parts) {
      if (!original.is_same(part.tensor)) {
        original = part.tensor;
        own = pinned(original);
      }
      part.tensor = own;
    }
  }
}

void ValueProbe::beforeReturn(bool inputsCopied) {
  if (inputsCopied) {  // The program may write to them, and so to an output that lies in one.
    return;
  }
  if (async_ && summary_.checks.untouched) {
    atReturn_ = {checksum(inputs_), inPlace_ && !inputs_.empty() ? 0 : checksum(outputs_)};
  }
}

bool ValueProbe::beforeLaunch() {
  if (atReturn_ && checksum(inputs_) != atReturn_->first) {
    summary_.touched = inPlace_ ? "tensor" : "input";
  } else if (atReturn_ && atReturn_->second != 0 && checksum(outputs_) != atReturn_->second) {
    summary_.touched = inPlace_ ? "tensor" : "output";
  }
  return summary_.touched.empty();
}

SummaryPtr ValueProbe::finish() {
  const Op op = summary_.call->op;
  const bool copied = summary_.checks.result && info(op).family == Op::AllReduce;
  const bool fused =
      summary_.arithmetic && !outputs_.empty() && outputs_.front().tensor.itemsize() <= kMovedWord;
  if (summary_.arithmetic) {
    summary_.output = sketch(outputs_, copied && fused, summary_.nonFiniteOutput);
    summary_.output.squares.clear();
  }
  if (copied) {
    summary_.copy = fused ? summary_.output.checksum() : checksum(outputs_);
  } else if (summary_.checks.result && moves_) {
    summary_.received = pieces(outputs_);
  }
  summary_.rewritten = op != Op::AllReduceCoalesced && version() != version_;
  inputs_.clear();
  outputs_.clear();
  return std::make_shared<const ValueSummary>(summary_);
}

}  // namespace checked_nccl
