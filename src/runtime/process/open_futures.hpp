#pragma once

#include <atomic>
#include <memory>

namespace checked_nccl {

/// Counts the futures that one job has given out and not completed. A callback on one may make a
/// call in another job of this process, which that job has no other way to foresee. Thread-safe.
class OpenFutures {
 public:
  /// Counts one for as long as the result is kept.
  std::shared_ptr<void> add() {
    ++*own_;
    ++inProcess();
    return {own_.get(), [own = own_](void*) {
              --inProcess();
              --*own;
            }};
  }

  bool anyElsewhere() const { return inProcess() > *own_; }

 private:
  static std::atomic<long>& inProcess() {
    static std::atomic<long> count = 0;
    return count;
  }

  const std::shared_ptr<std::atomic<long>> own_ = std::make_shared<std::atomic<long>>();
};

}  // namespace checked_nccl
