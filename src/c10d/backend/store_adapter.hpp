#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {

/// Lets the rendezvous use a c10d Store.
class StoreAdapter final : public Store {
 public:
  explicit StoreAdapter(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::vector<std::string>> tryGet(const std::vector<std::string>& keys) override {
    if (!store_->check(keys)) {
      return std::nullopt;
    }
    std::vector<std::string> values;
    for (const std::vector<uint8_t>& bytes : store_->multiGet(keys)) {
      values.emplace_back(bytes.begin(), bytes.end());
    }
    return values;
  }

  std::int64_t count(const std::string& key) override { return store_->add(key, 1); }

  std::string claim(const std::string& key, const std::string& value) override {
    try {
      return store_->compareSet(key, "", value);
    } catch (const std::exception&) {
      return value;  // A store written in Python may lack this, and the group works without it.
    }
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace checked_nccl
