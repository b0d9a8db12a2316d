#include "runtime/process/interpreter.hpp"

#include "os/mutex.hpp"

namespace checked_nccl {
namespace {

[[gnu::hot]] std::atomic<Interpreter*>& currentInterpreter() {
  static std::atomic<Interpreter*> current = new Interpreter;
  return current;
}

}  // namespace

[[gnu::hot]] ContextPtr& threadContext() {
  thread_local ContextPtr context;
  return context;
}

std::atomic<bool>& lossIsScaled() {
  static std::atomic<bool> scaled = false;
  return scaled;
}

[[gnu::hot]] Interpreter& interpreter() { return *currentInterpreter().load(); }

std::string firstLineOf(const std::exception_ptr& error) {
  assertMayBlock();
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& caught) {
    return std::string(*caught.what() == '\0' ? "(no message)" : firstLine(caught.what()));
  }
}

void setInterpreter(Interpreter& replacement) { currentInterpreter().store(&replacement); }

}  // namespace checked_nccl
