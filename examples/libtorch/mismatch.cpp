// Three ranks, here threads, compare their weights and sum a tensor twice. The second time, rank 2
// passes another shape.

#include <ATen/ops/ones.h>

#include <atomic>
#include <checked_nccl/checked_nccl.hpp>
#include <iostream>
#include <span>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace {

constexpr int kRanks = 3;

/// Any c10d::Backend can be checked. This one sums integers in a store.
class StoreBackend final : public c10d::Backend {
 public:
  StoreBackend(c10::intrusive_ptr<c10d::Store> store, int rank)
      : Backend(rank, kRanks), store_(std::move(store)) {}

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "store"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& /*options*/) override {
    const std::string call = std::to_string(++calls_) + "/";
    const std::span values(tensors[0].data_ptr<std::int64_t>(),
                           static_cast<std::size_t>(tensors[0].numel()));
    for (std::size_t i = 0; i < values.size(); ++i) {
      store_->add(call + std::to_string(i), values[i]);
    }
    if (store_->add(call + "arrived", 1) == kRanks) {
      store_->set(call + "summed", std::string("yes"));
    }
    store_->wait({call + "summed"});
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = store_->add(call + std::to_string(i), 0);
    }
    return nullptr;
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  int calls_ = 0;
};

std::int64_t countRanks(c10d::Backend& group, std::int64_t size) {
  std::vector<at::Tensor> tensors = {at::ones({size}, at::kLong)};
  group.allreduce(tensors)->wait();
  return tensors[0][0].item<std::int64_t>();
}

/// Returns whether weights that differ on rank 1 are found.
bool findsDrift(c10d::Backend& group) {
  checked_nccl::checkReplicas(group, {at::ones({3})});
  try {
    checked_nccl::checkReplicas(group,
                                {{"weight", at::ones({3}).mul(group.getRank() == 1 ? 2 : 1)}});
  } catch (const checked_nccl::CollectiveError& error) {
    return error.kind() == "divergence" && error.suspects() == std::vector{1};
  }
  return false;
}

/// Returns whether the rank got the right sum, and the right reports.
bool runRank(const c10::intrusive_ptr<c10d::Store>& store, int rank) {
  const auto group = checked_nccl::check(c10::make_intrusive<StoreBackend>(store, rank), store);
  const auto values = checked_nccl::Scope::checkValues();
  const auto label = checked_nccl::Scope::label("count");
  const bool sound = findsDrift(*group) && countRanks(*group, 4) == kRanks;
  try {
    countRanks(*group, rank == 2 ? 1 : 4);
  } catch (const checked_nccl::CollectiveError& error) {
    if (rank == 0) {
      std::cout << error.what() << '\n';
    }
    return sound && error.kind() == "mismatch" && error.suspects() == std::vector{2};
  }
  return false;
}

}  // namespace

int main() {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> ranks;
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.emplace_back([&, rank] { right += runRank(store, rank) ? 1 : 0; });
    }
  }
  return right == kRanks ? 0 : 1;
}
