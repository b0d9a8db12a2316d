#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "transport/startup/rendezvous.hpp"

namespace checked_nccl::test {

/// A store for ranks that are threads.
class MemoryStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    values_[key] = value;
    note(key.size() + value.size());
  }

  std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) override {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> found;
    std::size_t bytes = 0;
    for (const std::string& key : keys) {
      if (!values_.contains(key)) {
        return std::nullopt;
      }
      found.push_back(values_[key]);
      bytes += key.size() + found.back().size();
    }
    note(bytes);
    return found;
  }

  std::string claim(const std::string& key, const std::string& value) override {
    const std::scoped_lock lock(mutex_);
    note(key.size() + value.size());
    return values_.emplace(key, value).first->second;
  }

  std::int64_t count(const std::string& key) override {
    const std::scoped_lock lock(mutex_);
    return ++counts_[key];
  }

  /// The most reads and writes that any rank made. Polls for keys that are absent do not count.
  std::size_t mostP2ps() const {
    const std::scoped_lock lock(mutex_);
    return most_.p2ps;
  }

  /// The keys' and values' bytes in those reads and writes: the most of any rank, and of all.
  std::size_t mostBytes() const {
    const std::scoped_lock lock(mutex_);
    return most_.bytes;
  }
  std::size_t allBytes() const {
    const std::scoped_lock lock(mutex_);
    return allBytes_;
  }

 private:
  struct Use {
    std::size_t p2ps = 0;
    std::size_t bytes = 0;
  };

  void note(std::size_t bytes) {
    Use& use = uses_[std::this_thread::get_id()];
    use = {use.p2ps + 1, use.bytes + bytes};
    most_ = {std::max(most_.p2ps, use.p2ps), std::max(most_.bytes, use.bytes)};
    allBytes_ += bytes;
  }

  mutable std::mutex mutex_;
  std::map<std::string, std::string> values_;
  std::map<std::thread::id, Use> uses_;
  std::map<std::string, std::int64_t> counts_;
  Use most_;
  std::size_t allBytes_ = 0;
};

}  // namespace checked_nccl::test
