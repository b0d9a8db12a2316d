#include "runtime/process/interpreter.hpp"

namespace checked_nccl {
namespace {

std::atomic<Interpreter*>& currentInterpreter() {
  static std::atomic<Interpreter*> current = new Interpreter;
  return current;
}

}  // namespace

ContextPtr& threadContext() {
  thread_local ContextPtr context;
  return context;
}

std::atomic<bool>& lossIsScaled() {
  static std::atomic<bool> scaled = false;
  return scaled;
}

Interpreter& interpreter() { return *currentInterpreter().load(); }

void setInterpreter(Interpreter& replacement) { currentInterpreter().store(&replacement); }

}  // namespace checked_nccl
