#include "c10d/describe/held_tensors.hpp"

namespace checked_nccl {

at::Tensor pinned(const at::Tensor& tensor) {
  // A subclass's copy would be made by Python.
  const bool plain = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
                     !tensor.unsafeGetTensorImpl()->is_python_dispatch();
  return plain ? tensor.tensor_data() : tensor;
}

bool copiesInputs(const Operands& operands, Dialect dialect) {
  return dialect == Dialect::Gloo && operands.async &&
         info(operands.op).family == Op::ReduceScatter;
}

void HeldTensors::hold(at::Tensor& tensor, bool copy) {
  if (copy) {
    tensor = pinned(tensor).clone();
  } else {
    pins_.emplace_back(pinned(tensor), tensor);
    tensor = pins_.back().first;
  }
}

c10::IValue HeldTensors::restore(const c10::IValue& value) const {
  Originals originals;
  for (const auto& [pin, original] : pins_) {
    originals.emplace(pin.unsafeGetTensorImpl(), original);
  }
  return originals.empty() ? value : restore(value, originals);
}

c10::IValue HeldTensors::restore(const c10::IValue& value, const Originals& originals) {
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

}  // namespace checked_nccl
