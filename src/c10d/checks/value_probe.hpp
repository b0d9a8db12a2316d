#pragma once

#include <memory>
#include <vector>

#include "c10d/checks/tensor_summary.hpp"
#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"
#include "core/base/types.hpp"

namespace checked_nccl {

/// Takes the summaries of one call's tensors. Its methods are called one after another.
class ValueProbe {
 public:
  /// Looks at the inputs. Returns null for tensors that it cannot check.
  static std::unique_ptr<ValueProbe> start(const Operands& operands, BackendRules backendRules,
                                           const Ranks& members, std::size_t index,
                                           const ValueChecks& checks, const Call& call);

  /// The call, marked for a value check.
  const CallPtr& call() const { return summary_.call; }

  /// The call is to outlive its arguments, which the program may point at other memory.
  void pin();

  /// The program is about to go on, although the call has not been launched.
  void beforeReturn(bool inputsCopied);

  /// Returns whether the buffers are as they were at `beforeReturn`.
  bool beforeLaunch();

  /// Looks at the outputs.
  SummaryPtr finish();

 private:
  /// What one tensor, or a stretch of it, is to one peer.
  struct Part {
    at::Tensor tensor;
    std::int64_t begin = 0;
    std::int64_t count = 0;
    Rank peer = kAnyRank;
    std::uint64_t salt = 0;
  };
  using Parts = std::vector<Part>;
  class Layout;

  static void forEach(const Parts& parts, FunctionRef<void(const Part&, const Span&)> visit);
  static std::uint64_t checksum(const Parts& parts);
  static std::vector<Piece> pieces(const Parts& parts);
  Sketch sketch(const Parts& parts, bool withWords, NonFinite& nonFinite) const;
  std::int64_t version() const;

  ValueSummary summary_;
  Parts inputs_;
  Parts outputs_;
  bool moves_ = false;
  bool inPlace_ = false;
  bool async_ = false;
  std::int64_t version_ = 0;
  std::optional<std::pair<std::uint64_t, std::uint64_t>> atReturn_;
};

}  // namespace checked_nccl
