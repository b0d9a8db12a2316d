#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>
#include <vector>

#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// A tensor on the same memory and with the same sizes, whatever becomes of `tensor.data`. A sparse
/// tensor is returned as it is, since a backend replaces its parts.
inline at::Tensor pinned(const at::Tensor& tensor) {
  // A subclass's copy would be made by Python.
  const bool plain = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
                     !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  return plain ? tensor.tensor_data() : tensor;
}

/// Whether the program may reuse the call's inputs as soon as it returns.
inline bool copiesInputs(const Operands& operands, BackendRules backendRules) {
  return backendRules == BackendRules::Gloo && operands.async &&
         info(operands.op).family == Op::ReduceScatter;
}

/// Takes the arguments of a call that is launched later, as the backend would take them now.
class HeldTensors {
 public:
  /// Gloo's ops that copy their inputs have them as their second argument, after the outputs.
  explicit HeldTensors(bool copiesSecond = false) : copiesSecond_(copiesSecond) {}

  /// To be called for each argument, in order.
  template <typename Argument>
  Argument take(const Argument& argument) {
    Argument own = argument;
    hold(own, ++taken_ == 2 && copiesSecond_);
    return own;
  }

  /// A result of the call, with the program's own tensors in place of those that stood for them.
  c10::IValue restore(const c10::IValue& value) const {
    Originals originals;
    for (const auto& [pin, original] : pins_) {
      originals.emplace(pin.unsafeGetTensorImpl(), original);
    }
    return originals.empty() ? value : restore(value, originals);
  }

 private:
  using Originals = std::unordered_map<const c10::TensorImpl*, at::Tensor>;

  void hold(at::Tensor& tensor, bool copy) {
    if (copy) {
      tensor = pinned(tensor).clone();
    } else {
      pins_.emplace_back(pinned(tensor), tensor);
      tensor = pins_.back().first;
    }
  }

  template <typename Item>
  void hold(std::vector<Item>& list, bool copy) {
    for (Item& item : list) {
      hold(item, copy);
    }
  }

  template <typename Other>
  void hold(Other& /*other*/, bool /*copy*/) {}

  static c10::IValue restore(const c10::IValue& value, const Originals& originals) {
    if (value.isTensor()) {
      const auto found = originals.find(value.toTensor().unsafeGetTensorImpl());
      return found != originals.end() ? c10::IValue(found->second) : value;
    }
    if (!value.isList()) {
      return value;
    }
    const c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) {
      list.push_back(restore(item, originals));
    }
    return list;
  }

  bool copiesSecond_;
  int taken_ = 0;
  std::vector<std::pair<at::Tensor, at::Tensor>> pins_;  ///< Each with what it stands for.
};

}  // namespace checked_nccl
