#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "transport/rendezvous.hpp"

namespace checked_nccl::test {

/// A store for ranks that are threads.
class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
    count();
  }

  std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> found;
    for (const std::string& key : keys) {
      if (!values_.contains(key)) {
        return std::nullopt;
      }
      found.push_back(values_[key]);
    }
    count();
    return found;
  }

  std::string claim(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    count();
    return values_.emplace(key, value).first->second;
  }

  /// The most reads and writes that any rank made. Polls for keys that are absent do not count.
  std::size_t mostTransfers() const {
    const std::scoped_lock lock(mutex_);
    return most_;
  }

 private:
  void count() { most_ = std::max(most_, ++transfers_[std::this_thread::get_id()]); }

  mutable std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::map<std::thread::id, std::size_t> transfers_;
  std::size_t most_ = 0;
};

}  // namespace checked_nccl::test
