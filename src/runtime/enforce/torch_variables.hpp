#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace checked_nccl {

/// Apart from `Enforcer`, since the library `checked_nccl::nccl` does not link to the runtime.
inline void setTorchVariable(const char* name, const char* value) { ::setenv(name, value, 1); }

class ScopedTorchVariable {
 public:
  ScopedTorchVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) {
      before_ = before;
    }
    setTorchVariable(name, value);
  }
  ScopedTorchVariable(const ScopedTorchVariable&) = delete;
  ScopedTorchVariable& operator=(const ScopedTorchVariable&) = delete;
  ~ScopedTorchVariable() {
    before_ ? setTorchVariable(name_, before_->c_str()) : void(::unsetenv(name_));
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace checked_nccl
