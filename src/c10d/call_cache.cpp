#include "c10d/call_cache.hpp"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <span>

namespace checked_nccl {
namespace {

/// All that a Call is made from, as a list of numbers.
class Key {
 public:
  Key(const Operands& operands, const Caller& caller) {
    add(std::bit_cast<std::uintptr_t>(caller.site.get()));
    add(std::bit_cast<std::uintptr_t>(caller.context.get()));
    add(!caller.thread           ? 0
        : caller.thread->empty() ? 1
                                 : std::hash<std::string_view>{}(*caller.thread));
    add(static_cast<int>(operands.op));
    add(operands.peer.value_or(INT64_MIN));
    add(operands.rootTensor);
    add(operands.tag);
    add(operands.gpuChoice);
    add(operands.reduction != nullptr ? int{operands.reduction->op_} : -1);
    usable_ =
        caller.purpose.text.empty() &&
        (operands.reduction == nullptr || operands.reduction->op_ != c10d::ReduceOp::PREMUL_SUM);
    addTensors(operands.inputs);
    const bool inPlace = operands.outputs.data() == operands.inputs.data();
    if (inPlace && operands.inputLists.empty() && operands.outputLists.empty() &&
        operands.inputSplits.empty() && operands.outputSplits.empty()) {
      return;
    }
    usable_ = usable_ && !operands.sharedSlots();
    addTensors(inPlace ? at::TensorList{} : operands.outputs);
    for (const auto lists : {operands.inputLists, operands.outputLists}) {
      add(lists.size());
      std::ranges::for_each(lists, [&](at::TensorList list) { addTensors(list); });
    }
    addNumbers(operands.inputSplits);
    addNumbers(operands.outputSplits);
  }

  bool usable() const { return usable_; }
  std::span<const std::uint64_t> words() const { return {words_.data(), size_}; }

  std::uint64_t hash() const {
    std::uint64_t hash = 0;
    for (const std::uint64_t word : words()) {
      hash = std::rotl(hash, 7) ^ word;
    }
    return (hash * 0x9E3779B97F4A7C15ULL) >> 40U;
  }

 private:
  template <typename Number>
  void add(Number word) {
    usable_ = usable_ && size_ < words_.size();
    if (usable_) {
      words_[size_++] = static_cast<std::uint64_t>(word);
    }
  }

  void addNumbers(at::IntArrayRef numbers) {
    add(numbers.size());
    std::ranges::for_each(numbers, [&](std::int64_t number) { add(number); });
  }

  void addTensors(at::TensorList tensors) {
    add(tensors.size());
    const at::Tensor* previous = nullptr;
    for (std::size_t i = 0; i < tensors.size() && usable_; ++i) {
      const at::Tensor& tensor = tensors[i];
      usable_ = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
      // A list with an entry for each rank is mostly one tensor over and over.
      if (usable_ && (previous == nullptr || !alike(tensor, *previous))) {
        add(i);
        add(static_cast<int>(tensor.scalar_type()));
        add(std::hash<c10::Device>{}(tensor.device()));
        addNumbers(tensor.sizes());
        addNumbers(tensor.strides());
      }
      previous = &tensor;
    }
    add(-1);
  }

  static bool alike(const at::Tensor& a, const at::Tensor& b) {
    return a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
  }

  std::array<std::uint64_t, 128> words_;
  std::size_t size_ = 0;
  bool usable_ = true;
};

}  // namespace

CallPtr CallCache::find(const Operands& operands, const Caller& caller, FunctionRef<Call()> build) {
  const Key key(operands, caller);
  Slot& slot = slots_[key.hash() % slots_.size()];
  if (key.usable()) {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::equal(slot.key, key.words())) {
      return slot.call;
    }
  }
  auto call = std::make_shared<const Call>(build());
  if (key.usable()) {
    const std::scoped_lock lock(mutex_);
    slot.key.assign(key.words().begin(), key.words().end());
    slot.context = caller.context;
    slot.call = call;
  }
  return call;
}

}  // namespace checked_nccl
