#include "c10d/describe/call_cache.hpp"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>

namespace checked_nccl {
namespace {

/// All that a Call is made from, as a list of numbers.
class Key {
 public:
  Key(const Operands& operands, const Caller& caller) {
    const auto op = static_cast<std::uint64_t>(operands.op);
    const int reduction = operands.reduction != nullptr ? int{operands.reduction->op_} : -1;
    add(std::bit_cast<std::uintptr_t>(caller.site.get()),
        std::bit_cast<std::uintptr_t>(caller.context.get()),
        std::bit_cast<std::uintptr_t>(caller.purpose.get()),
        !caller.thread           ? 0
        : caller.thread->empty() ? 1
                                 : std::hash<std::string_view>{}(*caller.thread),
        op, operands.peer.value_or(INT64_MIN), operands.rootTensor, operands.tag,
        operands.gpuChoice, reduction);
    usable_ = reduction != c10d::ReduceOp::PREMUL_SUM && operands.config == nullptr;
    addTensors(operands.inputs);
    if (operands.outputs.data() != operands.inputs.data() || !operands.inputLists.empty() ||
        !operands.outputLists.empty() || !operands.inputSplits.empty() ||
        !operands.outputSplits.empty()) {
      addRest(operands);
    }
  }

  bool usable() const { return usable_; }
  std::span<const std::uint64_t> words() const { return {words_.data(), size_}; }

  std::uint64_t hash() const { return hash_; }

 private:
  template <typename... Numbers>
  void add(Numbers... numbers) {
    if (size_ + sizeof...(numbers) > words_.size()) [[unlikely]] {
      usable_ = false;
      return;
    }
    ((hash_ = std::rotl(hash_, 23) * 0x9E3779B97F4A7C15ULL +
              (words_[size_++] = static_cast<std::uint64_t>(numbers))),
     ...);
  }

  void addNumbers(at::IntArrayRef numbers) {
    add(numbers.size());
    std::ranges::for_each(numbers, [&](std::int64_t number) { add(number); });
  }

  [[gnu::noinline]] void addRest(const Operands& operands) {
    usable_ = usable_ && !operands.sharedSlots();
    addTensors(operands.outputs.data() == operands.inputs.data() ? at::TensorList{}
                                                                 : operands.outputs);
    for (const auto lists : {operands.inputLists, operands.outputLists}) {
      add(lists.size());
      std::ranges::for_each(lists, [&](at::TensorList list) { addTensors(list); });
    }
    addNumbers(operands.inputSplits);
    addNumbers(operands.outputSplits);
  }

  void addTensors(at::TensorList tensors) {
    for (std::size_t i = 0; i < tensors.size() && usable_; ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested()) [[unlikely]] {
        usable_ = false;
      } else if (i == 0 || !alike(tensor, tensors[i - 1])) {
        // A list with an entry for each rank is mostly one tensor over and over.
        const at::IntArrayRef sizes = tensor.sizes();
        const at::IntArrayRef strides = tensor.strides();
        add(i, tensor.scalar_type(), std::hash<c10::Device>{}(tensor.device()), sizes.size());
        for (std::size_t dimension = 0; dimension < sizes.size(); ++dimension) {
          add(sizes[dimension], strides[dimension]);
        }
      }
    }
    add(-1, tensors.size());
  }

  [[gnu::noinline]] static bool alike(const at::Tensor& a, const at::Tensor& b) {
    return a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
           a.sizes() == b.sizes() && a.strides() == b.strides();
  }

  std::array<std::uint64_t, 128> words_;
  std::size_t size_ = 0;
  std::uint64_t hash_ = 0;
  bool usable_ = true;
};

}  // namespace

[[gnu::hot, gnu::flatten]] CallPtr CallCache::find(const Operands& operands, const Caller& caller,
                                                   FunctionRef<Call()> build) {
  const Key key(operands, caller);
  if (key.usable()) [[likely]] {
    const std::scoped_lock lock(mutex_);
    const Slot* slot = slots_.find(key.hash());
    if (slot != nullptr && std::ranges::equal(slot->key, key.words())) [[likely]] {
      return slot->call;
    }
  }
  return add(key.hash(), key.usable() ? key.words() : std::span<const std::uint64_t>(), caller,
             build);
}

CallPtr CallCache::add(std::uint64_t hash, std::span<const std::uint64_t> key, const Caller& caller,
                       FunctionRef<Call()> build) {
  auto call = std::make_shared<const Call>(build());
  if (key.empty()) {
    return call;
  }
  const std::scoped_lock lock(mutex_);
  slots_.add(hash, Slot{{key.begin(), key.end()}, caller.context, caller.purpose, call},
             weightOf(*call));
  return call;
}

}  // namespace checked_nccl
