#pragma once

#include <boost/circular_buffer.hpp>
#include <cstddef>
#include <utility>

namespace checked_nccl {

/// A queue that, unlike std::deque, allocates nothing while its length is steady.
template <typename T>
class RingBuffer : public boost::circular_buffer<T> {
 public:
  void push(T value) {
    constexpr std::size_t kAlwaysKept = 1024;
    if (this->full() || (this->capacity() > kAlwaysKept && this->size() < this->capacity() / 8))
        [[unlikely]] {
      refit();
    }
    this->push_back(std::move(value));
  }

 private:
  [[gnu::noinline]] void refit() {
    constexpr std::size_t kSmallest = 8;
    this->set_capacity(this->full() ? std::max(kSmallest, 2 * this->capacity())
                                    : this->capacity() / 2);
  }
};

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
