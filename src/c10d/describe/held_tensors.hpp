#pragma once

#include <ATen/core/ivalue.h>

#include <unordered_map>
#include <vector>

#include "c10d/describe/dialect.hpp"
#include "c10d/describe/operands.hpp"

namespace checked_nccl {

/// A tensor on the same memory and with the same sizes, whatever becomes of `tensor.data`. A sparse
/// tensor is returned as it is, since a backend replaces its parts.
at::Tensor pinned(const at::Tensor& tensor);

/// Whether the program may reuse the call's inputs as soon as it returns.
bool copiesInputs(const Operands& operands, Dialect dialect);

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
  c10::IValue restore(const c10::IValue& value) const;

 private:
  using Originals = std::unordered_map<const c10::TensorImpl*, at::Tensor>;

  void hold(at::Tensor& tensor, bool copy);

  template <typename Item>
  void hold(std::vector<Item>& list, bool copy) {
    for (Item& item : list) {
      hold(item, copy);
    }
  }

  template <typename Other>
  void hold(Other& /*other*/, bool /*copy*/) {}

  static c10::IValue restore(const c10::IValue& value, const Originals& originals);

  bool copiesSecond_;
  int taken_ = 0;
  std::vector<std::pair<at::Tensor, at::Tensor>> pins_;  ///< Each with what it stands for.
};

}  // namespace checked_nccl
