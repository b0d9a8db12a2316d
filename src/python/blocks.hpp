#pragma once

// The `with` blocks of label, unchecked and check_values. They are kept in a context variable, and
// so follow an asyncio task as well as a thread.

#include <pybind11/pybind11.h>

#include <functional>

#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

/// What one block adds to the context of the calls inside it.
struct Block {
  std::optional<std::string> label;
  bool unchecked = false;
  std::vector<Parameter> parameters;
  std::optional<ValueChecks> values;
  /// If set, says whether the block still runs. One in a compiled graph has no `finally`.
  std::function<bool()> isRunning;
};
using BlockPtr = std::shared_ptr<Block>;

/// These need the GIL. Blocks may end in any order, as those of generators do.
void enterBlock(const BlockPtr& block);
void leaveBlock(const BlockPtr& block);

/// The context of a call that this thread makes now. It takes the GIL only if the thread has
/// changed tasks since it last asked or is in a compiled block, and never in a program that has no
/// blocks. A `foreignThread` is one that Python did not start.
ContextPtr currentContext(bool foreignThread);

}  // namespace checked_nccl
