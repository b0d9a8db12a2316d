#pragma once

#include <stdexcept>

#include "c10d/describe/operands.hpp"
#include "c10d/describe/torch_types.hpp"

namespace checked_nccl {

/// Arguments that the inner backend would reject on this rank alone.
struct Malformed : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Builds one Call, by the rules of one backend for each form of call.
class Describer {
 public:
  Describer(const Operands& given, BackendRules backendRules, const Ranks& members,
            std::size_t index)
      : given_(given),
        backendRules_(backendRules),
        members_(members),
        index_(index),
        call_{.op = given.op} {}
  virtual ~Describer() = default;

 protected:
  using List = at::TensorList;
  using Lists = c10::ArrayRef<Tensors>;

  void dispatch();
  bool isRoot() const { return call_.peer == members_[index_]; }

  const Operands& given_;
  const BackendRules backendRules_;
  const Ranks& members_;
  const std::size_t index_;
  Call call_;

 private:
  /// all_reduce, broadcast or reduce.
  virtual void inPlaceCall(List tensors) = 0;
  virtual void allReduceCoalesced(List tensors) = 0;
  virtual void allGather(Lists outputs, List inputs) = 0;
  virtual void allGatherCoalesced(Lists outputs, List inputs) = 0;
  virtual void reduceScatter(List outputs, Lists inputs) = 0;
  /// all_gather_into_tensor or reduce_scatter_tensor, alone or coalesced.
  virtual void flat(List wholes, List parts, bool gathers) = 0;
  /// gather or scatter. `owned` holds this rank's share, and `lists` the root's list of all shares.
  virtual void rooted(Lists lists, List owned, bool gathers) = 0;
  virtual void gatherIntoTensor(const at::Tensor& output, const at::Tensor& input) = 0;
  virtual void allToAll(List outputs, List inputs) = 0;
  virtual void allToAllSingle(const at::Tensor& output, const at::Tensor& input) = 0;
  virtual void p2p(List tensors) = 0;
};

/// Turns the arguments of a collective into a Call, for any backend but NCCL. It throws Malformed
/// where the inner backend would refuse them, so that a rejected call takes no sequence number.
Call describeForHost(const Operands& operands, BackendRules backendRules, const Ranks& members,
                     std::size_t index);

/// Says what NCCL would do with the arguments if torch's backend passed them on, and whether that
/// is expected to refuse them instead. It refuses nothing itself, as the backend's checks change
/// with its version. test/python/gpu/test_oracle.py holds it to what the real backends do.
Call describeForNccl(const Operands& operands, BackendRules backendRules, const Ranks& members,
                     std::size_t index);

}  // namespace checked_nccl
