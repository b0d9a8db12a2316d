#pragma once

// Checks the calls of any c10d::Backend, in a program with no Python. See docs/cpp.md.

#include <c10/util/Exception.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)

namespace checked_nccl {

/// The ranks of a group fell out of step. `what()` is the report's text.
class CollectiveError : public c10::DistBackendError {
 public:
  /// `json` is a report, as in the report folder.
  explicit CollectiveError(const std::string& json);

  /// "mismatch", "skipped", "rank_lost" and so on.
  const std::string& kind() const { return kind_; }

  /// Sorted global ranks; none on a tie.
  const std::vector<int>& suspects() const { return suspects_; }

  /// The whole report.
  const std::string& json() const { return json_; }

 private:
  std::string json_;
  std::string kind_;
  std::vector<int> suspects_;
};

struct GroupOptions {
  /// As reports show it. Groups of one job that have the same ranks need different names.
  std::string name = "default";

  /// How long a call waits for the other ranks. It should not exceed the inner backend's own.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// For a subgroup: a checked backend of the whole job, and the members' global ranks in group
  /// order. Deadlocks are then found across the job's groups.
  c10::intrusive_ptr<c10d::Backend> world;
  std::vector<int> ranks;

  /// A GPU to bind the backend to, and to connect on at once.
  std::optional<c10::Device> device;
};

/// Returns a backend that checks each call and passes it to `inner`; or `inner` itself, under
/// CHECKED_NCCL=0. All members must call this, with a store that only this group uses.
c10::intrusive_ptr<c10d::Backend> check(c10::intrusive_ptr<c10d::Backend> inner,
                                        c10::intrusive_ptr<c10d::Store> store,
                                        const GroupOptions& options = {});

/// Throws a CollectiveError of kind "divergence" on every member, unless all pass tensors that are
/// equal bit for bit. It is a collective, and the group can still be used after that error. A group
/// that is not checked compares nothing, and says so once.
void checkReplicas(c10d::Backend& group, at::TensorList tensors);

/// The same with names for the report, such as `module.named_parameters().pairs()` gives.
void checkReplicas(c10d::Backend& group,
                   const std::vector<std::pair<std::string, at::Tensor>>& tensors);

/// Has `callback` called with the JSON of each report that this process gets. It runs on another
/// thread, before the error is thrown or the process is ended, and is waited for up to 5 s.
void onFinding(std::function<void(const std::string&)> callback);

/// Marks the calls that this thread makes until the end of its scope.
class Scope {
 public:
  /// Adds `text` to their fingerprints. Labels nest.
  [[nodiscard]] static Scope label(const std::string& text);

  /// Counts them, but compares nothing except their op.
  [[nodiscard]] static Scope unchecked();

  /// Checks their values, or those of one in `every`. `checks` is as for CHECKED_NCCL_VALUES.
  [[nodiscard]] static Scope checkValues(const std::string& checks = "1", std::uint64_t every = 1);

  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  explicit Scope(std::shared_ptr<const void> outer) : outer_(std::move(outer)) {}

  std::shared_ptr<const void> outer_;
};

}  // namespace checked_nccl

#pragma GCC visibility pop
