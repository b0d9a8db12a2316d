#pragma once

#include <boost/hash2/xxhash.hpp>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

namespace checked_nccl {

/// XXH64 over a list of values. Strings and vectors carry their length, so fields cannot blend.
class Hasher {
 public:
  template <typename T>
    requires std::is_arithmetic_v<T> || std::is_enum_v<T>
  Hasher& add(T value) {
    state_.update(&value, sizeof value);
    return *this;
  }

  Hasher& add(std::string_view text) {
    add(text.size());
    state_.update(text.data(), text.size());
    return *this;
  }

  template <typename T>
  Hasher& add(const std::vector<T>& values) {
    add(values.size());
    for (const T& value : values) {
      add(value);
    }
    return *this;
  }

  /// Never 0, which digests reserve for "nothing to compare".
  std::uint64_t finish() { return state_.result() | 1U; }

 private:
  boost::hash2::xxhash_64 state_;
};

template <typename... Values>
std::uint64_t hashOf(const Values&... values) {
  Hasher hasher;
  (hasher.add(values), ...);
  return hasher.finish();
}

}  // namespace checked_nccl
