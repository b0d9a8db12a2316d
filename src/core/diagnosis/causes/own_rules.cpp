// Where the checker makes a call wait, and the plain backend might not.

#include <algorithm>

#include "core/diagnosis/causes/causes.hpp"

namespace checked_nccl {
namespace {

bool endsEarlyUnchecked(const Row& row) {
  if (!row.call || row.call->onGpu || isTransfer(row.call->op)) {
    return false;
  }
  const Call& call = *row.call;
  const auto empty = [](const TensorSpec& tensor) { return tensor.numel() == 0; };
  return !info(call.op).peer.empty() ||
         (!call.tensors.empty() && std::ranges::all_of(call.tensors, empty));
}

}  // namespace

bool blameOwnRules(const Evidence& /*evidence*/, Finding& finding) {
  const auto row = std::ranges::find_if(finding.rows, endsEarlyUnchecked);
  if (finding.kind != Kind::Deadlock || row == finding.rows.end()) {
    return false;
  }
  const std::string_view op = info(row->call->op).name;
  finding.note("held_for_all"_code, "plain Gloo may let some ranks finish this ", op,
               " before the others have made it. The checker holds it until all "
               "have, since only then is it known that their calls agree");
  finding.help(
      "wait_later"_code,
      "Make the blocking calls in the same order on every rank, or pass async_op=True to the ", op,
      " and wait for it after the other call.");
  return true;
}

}  // namespace checked_nccl
