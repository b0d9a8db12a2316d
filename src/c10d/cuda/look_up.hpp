#pragma once

#include <dlfcn.h>

namespace checked_nccl {

/// A function of a library that is loaded already, or of one that it depends on. Else null.
template <typename Function>
Function* lookUp(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? reinterpret_cast<Function*>(::dlsym(handle, name)) : nullptr;
}

}  // namespace checked_nccl
