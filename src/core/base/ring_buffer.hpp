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
    constexpr std::size_t kSmallest = 8;
    constexpr std::size_t kAlwaysKept = 512;
    if (this->full()) {
      this->set_capacity(std::max(kSmallest, 2 * this->capacity()));
    } else if (this->capacity() > kAlwaysKept && this->size() < this->capacity() / 8) {
      this->set_capacity(this->capacity() / 2);
    }
    this->push_back(std::move(value));
  }
};

}  // namespace checked_nccl
