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

}  // namespace checked_nccl
