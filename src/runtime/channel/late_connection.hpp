#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "core/base/function_ref.hpp"
#include "core/base/types.hpp"

namespace checked_nccl {

/// Connects an inner backend that was made unconnected, since its job may never use a GPU.
///
/// Connecting takes every member, so it runs on a spare thread, whatever the program is doing.
/// Thread-safe, and calls nothing under its lock.
class LateConnection : public std::enable_shared_from_this<LateConnection> {
 public:
  /// `usesGpu` says whether this process has begun to.
  LateConnection(std::function<void()> connect, std::function<bool()> usesGpu)
      : connect_(std::move(connect)), usesGpu_(std::move(usesGpu)) {}

  /// Does nothing after the first time, or after `decline`.
  void start();

  /// Unless it has started or the process uses a GPU, makes sure that it never starts.
  bool decline();

  bool connected() const;

  /// Waits for its end, and throws its error. `hopeless` is asked now and then, and may throw. Once
  /// that has held for a while, this returns false.
  bool await(FunctionRef<bool()> hopeless);

 private:
  enum class Stage : std::uint8_t { Idle, Declined, Running, Over };

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> connect_;
  const std::function<bool()> usesGpu_;
  Stage stage_ = Stage::Idle;
  std::exception_ptr error_;
};

}  // namespace checked_nccl
