#pragma once

#include <cstddef>
#include <utility>

namespace checked_nccl {

/// A map that begins anew when what was added to it has reached a weight. Adding may therefore end
/// the life of any value.
template <typename Map, std::size_t kMostWeight>
class BoundedCache {
 public:
  using Value = typename Map::mapped_type;

  /// Null if it is not there.
  template <typename Key>
  const Value* find(const Key& key) const {
    const auto found = map_.find(key);
    return found != map_.end() ? &found->second : nullptr;
  }

  const Value& add(typename Map::key_type key, Value value, std::size_t weight = 1) {
    if (weight_ >= kMostWeight) {
      clear();
    }
    weight_ += weight;
    return map_.insert_or_assign(std::move(key), std::move(value)).first->second;
  }

  template <typename Key, typename Make>
  const Value& get(const Key& key, Make make) {
    const Value* known = find(key);
    return known != nullptr ? *known : add(typename Map::key_type(key), make());
  }

  void clear() {
    map_.clear();
    weight_ = 0;
  }

 private:
  Map map_;
  std::size_t weight_ = 0;
};

}  // namespace checked_nccl
