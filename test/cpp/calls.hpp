#pragma once

#include <memory>
#include <utility>

#include "core/call/call.hpp"

namespace checked_nccl::test {

inline Call makeCall(Op op, std::vector<std::int64_t> shape, int line = 1, Rank peer = kAnyRank,
                     int tag = 0) {
  return {.op = op,
          .device = "cpu",
          .tensors = {{.dtype = "float32", .shape = std::move(shape)}},
          .reduction = {op == Op::AllReduce ? "SUM" : ""},
          .peer = peer,
          .tag = tag,
          .site = makeSite({{"/src/train.py", line, "main"}})};
}

inline CallPtr shared(Call call) { return std::make_shared<const Call>(std::move(call)); }

}  // namespace checked_nccl::test
