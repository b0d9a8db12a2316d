#pragma once

#include <optional>
#include <string>
#include <vector>

namespace checked_nccl {

/// The part of a c10d Store that is needed to meet.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;

  /// The values of all the keys, or nothing if any is absent. Does not wait.
  virtual std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) = 0;

  /// Adds 1 to a counter, and returns the sum.
  virtual std::int64_t count(const std::string& key) = 0;

  /// Sets the key unless it is set, and returns what it then holds.
  virtual std::string claim(const std::string& key, const std::string& value) = 0;
};

}  // namespace checked_nccl
