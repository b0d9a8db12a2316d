#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "c10d/describe/describer.hpp"
#include "c10d/describe/tensor_spec.hpp"
#include "core/base/text.hpp"

namespace checked_nccl {
namespace {

/// Sizes with their strides, outermost first, with no two that could be joined. Tensors have equal
/// runs if their n-th elements, counted in logical order, lie at equal offsets.
using Runs = std::vector<std::pair<std::int64_t, std::int64_t>>;

/// The runs of `copies` such tensors, one behind the other.
Runs runsOf(const at::Tensor& tensor, std::int64_t copies = 1) {
  Runs runs;
  const auto add = [&](std::int64_t size, std::int64_t stride) {
    if (!runs.empty() && runs.back().second == size * stride && size != 1) {
      runs.back() = {runs.back().first * size, stride};
    } else if (size != 1) {
      runs.emplace_back(size, stride);
    }
  };
  add(copies, tensor.numel());
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    add(tensor.size(dim), tensor.stride(dim));
  }
  return tensor.numel() == 0 ? Runs{} : runs;
}

/// Which of torch's backends make a check.
enum CheckedBy : std::uint8_t { Both, NewOnly };

class NcclDescriber final : public Describer {
 public:
  using Describer::Describer;

  Call build() && {
    try {
      dispatch();
    } catch (const Meaningless& error) {
      call_ = {
          .op = given_.op,
          .peer = call_.peer,
          .argumentError = {
              .why = error.what(), .malformed = true, .refusable = call_.argumentError.refusable}};
      if (const at::Tensor* sample = given_.sample()) {
        call_.tensors = {specOf(*sample)};
      }
    }
    return std::move(call_);
  }

 private:
  /// Ends the description of arguments that have no meaning.
  struct Meaningless : std::runtime_error {
    using runtime_error::runtime_error;
  };

  std::int64_t size() const { return static_cast<std::int64_t>(members_.size()); }

  /// For a check of the backend's that arguments with a clear meaning can fail.
  void expect(bool condition, CheckedBy by) {
    call_.argumentError.refusable =
        call_.argumentError.refusable || (!condition && (by == Both || isNew_));
  }

  template <typename... Parts>
  void need(bool condition, CheckedBy by, const Parts&... why) {
    expect(condition, by);
    if (!condition) {
      throw Meaningless(cat(why...));
    }
  }

  template <typename T>
  const T& only(c10::ArrayRef<T> items) {
    need(items.size() == 1, Both, "NCCL takes one tensor or list, and was given ", items.size());
    return items.front();
  }

  void needOnePerMember(List list, CheckedBy by) {
    need(list.size() == members_.size(), by, "the list's length is ", list.size(),
         ", but the group's size is ", members_.size());
  }

  void needMultiple(const at::Tensor& whole, const at::Tensor& part, std::int64_t times,
                    CheckedBy by) {
    if (whole.scalar_type() != part.scalar_type() || whole.numel() != part.numel() * times) {
      need(false, by, spell(whole), " does not hold ", times == 1 ? "" : cat(times, " times "),
           "the elements of ", spell(part));
    }
  }

  void setPeer() {
    const std::int64_t peer = given_.peer.value_or(-1);
    need(peer >= 0 && peer < size(), Both, "the group has no rank ", peer);
    call_.peer = members_[static_cast<std::size_t>(peer)];
  }

  void expectContiguous(const at::Tensor& tensor, CheckedBy by) {
    need(tensor.layout() == at::kStrided, Both, "NCCL takes only dense tensors");
    expect(tensor.is_contiguous(tensor.suggest_memory_format()), by);
  }

  /// For a tensor whose memory is handed to NCCL. `by` says who insists that it is contiguous, in
  /// the usual order or channels last.
  TensorSpec raw(const at::Tensor& tensor, CheckedBy by) {
    expectContiguous(tensor, by);
    return readAsItLies(call_, tensor, "NCCL");
  }

  /// Like `raw`, where the old backend asks only that the tensor has no gaps.
  TensorSpec gapless(const at::Tensor& tensor) {
    TensorSpec spec = raw(tensor, NewOnly);
    expect(tensor.is_non_overlapping_and_dense(), Both);
    return spec;
  }

  /// For a tensor whose bytes NCCL moves to or from a contiguous buffer of the backend's.
  TensorSpec besideBuffer(const at::Tensor& tensor) {
    TensorSpec spec = raw(tensor, Both);
    if (!tensor.is_contiguous() && call_.argumentError.why.empty()) {
      call_.argumentError.why = cat("the backend copies between ", spell(spec),
                                    " and a contiguous buffer as the bytes lie");
    }
    return spec;
  }

  /// NCCL moves bytes between `part` and `whole`, which holds `times` of it.
  void matchLayouts(const at::Tensor& whole, const at::Tensor& part, std::int64_t times,
                    bool wholeIsOutput) {
    if (runsOf(whole) == runsOf(part, times)) {
      return;
    }
    const TensorSpec wholeSpec = clonedSpec(whole);
    const TensorSpec partSpec = clonedSpec(part);
    noteLayoutsDiffer(call_, wholeIsOutput ? partSpec : wholeSpec,
                      wholeIsOutput ? wholeSpec : partSpec);
  }

  void inPlaceCall(List tensors) override {
    const at::Tensor& tensor = only(tensors);
    if (given_.op != Op::AllReduce) {
      setPeer();
    }
    const bool sparse = given_.op == Op::AllReduce && tensor.is_sparse();
    call_.tensors = {sparse ? specOf(tensor) : raw(tensor, Both)};
  }

  void allReduceCoalesced(List tensors) override {
    need(!tensors.empty(), Both, "the list is empty");
    for (const at::Tensor& tensor : tensors) {
      call_.tensors.push_back(gapless(tensor));
      expect(isNew_ || tensor.scalar_type() == tensors.front().scalar_type(), Both);
    }
  }

  /// A list whose tensors each have a broadcast or reduce of their own. `own` is the other end of
  /// this rank's entry in the list.
  void piecewise(List list, const at::Tensor& own, bool listIsOutput) {
    raw(own, Both);
    const auto differs = [&](const at::Tensor& tensor) {
      return tensor.sizes() != list.front().sizes() || runsOf(tensor) != runsOf(list.front());
    };
    TensorSpecs specs;
    for (const at::Tensor& tensor : list) {
      specs.push_back(raw(tensor, NewOnly));
      need(tensor.scalar_type() == own.scalar_type(), NewOnly, spell(tensor), " and ", spell(own),
           " differ in dtype");
    }
    needMultiple(list[index_], own, 1, Both);
    matchLayouts(list[index_], own, 1, listIsOutput);
    const bool alike = std::ranges::none_of(list, differs);
    call_.form.perRank = call_.form.perRank || !alike;
    call_.form.piecewise = call_.form.piecewise || !alike || own.numel() != 0;
    specs.resize(alike ? 1 : specs.size());
    std::ranges::move(specs, std::back_inserter(call_.tensors));
  }

  /// A list that the backend copies to or from one flat buffer, whatever its layout.
  void buffered(List list, const at::Tensor& own) {
    for (const at::Tensor& tensor : list) {
      need(tensor.layout() == at::kStrided, Both, "NCCL takes only dense tensors");
      needMultiple(tensor, own, 1, NewOnly);
    }
  }

  void allGather(Lists lists, List inputs) override {
    const List outputs = only(lists);
    const at::Tensor& input = only(inputs);
    needOnePerMember(outputs, NewOnly);
    if (isNew_ ? !given_.outputsAlias() : uneven(outputs)) {
      piecewise(outputs, input, true);
      return;
    }
    buffered(outputs, input);
    expectContiguous(input, Both);
    // The old backend makes the input contiguous too.
    call_.tensors = {isNew_ ? besideBuffer(input) : specOf(input)};
  }

  void allGatherCoalesced(Lists outputs, List inputs) override {
    need(isNew_ && outputs.size() == inputs.size(), Both,
         "there is not one list of outputs for each input");
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      allGather(outputs.slice(i, 1), inputs.slice(i, 1));
    }
  }

  void reduceScatter(List outputs, Lists lists) override {
    const List inputs = only(lists);
    const at::Tensor& output = only(outputs);
    needOnePerMember(inputs, NewOnly);
    if (isNew_ || uneven(inputs)) {
      piecewise(inputs, output, false);
      return;
    }
    buffered(inputs, output);
    call_.tensors = {besideBuffer(output)};
  }

  void flat(List wholes, List parts, bool gathers) override {
    const bool alone = given_.op == Op::AllGatherIntoTensor || given_.op == Op::ReduceScatterTensor;
    const CheckedBy contiguity = alone && gathers ? Both : NewOnly;
    need(wholes.size() == parts.size(), NewOnly, "there is not one output for each input");
    for (std::size_t i = 0; i < parts.size(); ++i) {
      raw(wholes[i], contiguity);
      call_.form.whole.push_back(specOf(wholes[i]));
      call_.tensors.push_back(raw(parts[i], contiguity));
      needMultiple(wholes[i], parts[i], size(), alone ? Both : NewOnly);
      matchLayouts(wholes[i], parts[i], size(), gathers);
    }
  }

  /// The root copies its own share, whatever the layouts.
  void rooted(Lists lists, List owned, bool gathers) override {
    const at::Tensor& own = only(owned);
    setPeer();
    call_.tensors = {raw(own, gathers ? Both : NewOnly)};
    if (!isRoot()) {
      need(lists.empty(), Both, "only the root takes a list");
      return;
    }
    const List list = only(lists);
    needOnePerMember(list, Both);
    for (std::size_t i = 0; i < list.size(); ++i) {
      expect(list[i].sizes() == own.sizes(), Both);
      needMultiple(list[i], own, 1, Both);
      if (i == index_) {
        expectContiguous(list[i], NewOnly);
      } else {
        raw(list[i], NewOnly);
        matchLayouts(list[i], own, 1, gathers);
      }
    }
  }

  void gatherIntoTensor(const at::Tensor& output, const at::Tensor& input) override {
    setPeer();
    call_.tensors = {raw(input, Both)};
    if (isRoot()) {
      raw(output, Both);
      needMultiple(output, input, size(), Both);
      matchLayouts(output, input, size(), true);
    }
  }

  void allToAll(List outputs, List inputs) override {
    for (const auto& [list, specs] :
         {std::pair(inputs, &call_.form.sends), std::pair(outputs, &call_.form.recvs)}) {
      needOnePerMember(list, list.size() > members_.size() ? Both : NewOnly);
      for (const at::Tensor& tensor : list) {
        specs->push_back(raw(tensor, Both));
      }
    }
  }

  TensorSpecs parts(const at::Tensor& tensor, at::IntArrayRef splits, bool anySplits) {
    TensorSpec whole = raw(tensor, Both);
    const std::int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
    if (!splits.empty()) {
      need(tensor.dim() > 0 && splits.size() == members_.size() && std::ranges::min(splits) >= 0 &&
               std::reduce(splits.begin(), splits.end()) == rows,
           Both, "the split sizes ", splits, " do not divide ", spell(tensor), " among ", size(),
           " ranks");
    } else if (rows % size() != 0 || tensor.dim() == 0) {
      // With no split sizes at all, the old backend cuts through rows.
      expect(false, anySplits ? Both : NewOnly);
      need(tensor.numel() % size() == 0 && whole.order.empty(), NewOnly, spell(whole),
           " does not divide equally among ", size(), " ranks");
      whole.shape = {tensor.numel()};
    }
    return rowsForEach(call_, whole, tensor.strides(), splits, members_.size());
  }

  void allToAllSingle(const at::Tensor& output, const at::Tensor& input) override {
    const bool anySplits = !given_.inputSplits.empty() || !given_.outputSplits.empty();
    call_.form.sends = parts(input, given_.inputSplits, anySplits);
    call_.form.recvs = parts(output, given_.outputSplits, anySplits);
    call_.form.whole = {specOf(input)};
    if (!anySplits) {
      needMultiple(output, input, 1, NewOnly);
    }
  }

  void p2p(List tensors) override {
    const at::Tensor& tensor = only(tensors);
    setPeer();
    call_.tag = given_.tag;
    call_.tensors = {gapless(tensor)};
  }

  const bool isNew_ = isNewNccl(backendRules_);
};

}  // namespace

Call describeForNccl(const Operands& operands, BackendRules backendRules, const Ranks& members,
                     std::size_t index) {
  Call call = NcclDescriber(operands, backendRules, members, index).build();
  const bool inPlace = operands.inputs.data() == operands.outputs.data();
  const bool copied = operands.op == Op::Gather || operands.op == Op::Scatter;
  if (members.size() == 1 && (inPlace || copied) && !call.argumentError.malformed) {
    call.argumentError.why.clear();  // NCCL moves nothing.
  }
  return call;
}

}  // namespace checked_nccl
