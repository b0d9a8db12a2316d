#pragma once

#include "c10d/backend/checker.hpp"
#include "c10d/backend/forwarding_backend.hpp"

namespace checked_nccl {

/// Turns each of a backend's calls that move tensors into operands for its `Checker`.
class CheckedCalls : public ForwardingBackend {
 public:
  CheckedCalls(BackendPtr backend, std::shared_ptr<Channel> channel, BackendTraits traits)
      : ForwardingBackend(std::move(backend)) {
    checker_.emplace(inner_, std::move(channel), std::move(traits));
  }

  [[gnu::hot]] WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run({Op::AllReduce, tensors, tensors}, &Backend::allreduce, tensors, options);
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return run({Op::AllReduce, tensors, tensors}, &Backend::allreduce_sparse, tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return run({Op::AllReduceCoalesced, tensors, tensors}, &Backend::allreduce_coalesced, tensors,
               options);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run({Op::Broadcast, tensors, tensors}, &Backend::broadcast, tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run({Op::Reduce, tensors, tensors}, &Backend::reduce, tensors, options);
  }
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return run({.op = Op::AllGather, .inputs = inputs, .outputLists = outputs}, &Backend::allgather,
               outputs, inputs, options);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return run({Op::AllGatherIntoTensor, input, output}, &Backend::_allgather_base, output, input,
               options);
  }
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return run({.op = Op::AllGatherCoalesced, .inputs = inputs, .outputLists = outputs},
               &Backend::allgather_coalesced, outputs, inputs, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return run({Op::AllGatherIntoTensorCoalesced, inputs, outputs},
               &Backend::allgather_into_tensor_coalesced, outputs, inputs, options);
  }
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    return run({.op = Op::Gather, .inputs = inputs, .outputLists = outputs}, &Backend::gather,
               outputs, inputs, options);
  }
#ifdef HAS_Backend_gather_single
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return run({Op::GatherIntoTensor, input, output}, &Backend::gather_single, output, input,
               options);
  }
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    return run({.op = Op::Scatter, .outputs = outputs, .inputLists = inputs}, &Backend::scatter,
               outputs, inputs, options);
  }
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return run({.op = Op::ReduceScatter, .outputs = outputs, .inputLists = inputs},
               &Backend::reduce_scatter, outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return run({Op::ReduceScatterTensor, input, output}, &Backend::_reduce_scatter_base, output,
               input, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return run({Op::ReduceScatterTensorCoalesced, inputs, outputs},
               &Backend::reduce_scatter_tensor_coalesced, outputs, inputs, options);
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return run({Op::AllToAll, inputs, outputs}, &Backend::alltoall, outputs, inputs, options);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                        std::vector<int64_t>& inputSplits,
                        const c10d::AllToAllOptions& options) override {
    return run({.op = Op::AllToAllSingle,
                .inputs = input,
                .outputs = output,
                .inputSplits = inputSplits,
                .outputSplits = outputSplits},
               &Backend::alltoall_base, output, input, outputSplits, inputSplits, options);
  }
  WorkPtr send(Tensors& tensors, int destination, int tag) override {
    return run({.op = Op::Send, .inputs = tensors, .peer = destination, .tag = tagFor(tag)},
               &Backend::send, tensors, destination, tag);
  }
  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    return run({.op = Op::Recv, .outputs = tensors, .peer = source, .tag = tagFor(tag)},
               &Backend::recv, tensors, source, tag);
  }

 protected:
  /// Adds what an op's options say to its operands.
  template <typename Argument>
  static void absorb(Operands& operands, const Argument& options) {
    if constexpr (requires { options.timeout; }) {
      operands.timeout = options.timeout;
    }
    if constexpr (requires { options.asyncOp; }) {
      operands.async = options.asyncOp;
    }
    if constexpr (requires { options.reduceOp; }) {
      operands.reduction = &options.reduceOp;
    }
    if constexpr (requires { options.rootRank; }) {
      operands.peer = options.rootRank;
    }
    if constexpr (requires { options.config; }) {
      operands.config = options.config ? &*options.config : nullptr;
    }
    if constexpr (requires { options.rootTensor; }) {
      operands.rootTensor = options.rootTensor;
    }
  }

  /// Checks a call, and makes it as `method` of the inner backend with these arguments.
  template <typename Method, typename... Arguments>
  WorkPtr run(Operands operands, Method method, Arguments&... arguments) {
    passSettingsInward();
    (absorb(operands, arguments), ...);
    return checker_->run(
        inner_, operands, [&] { return (*inner_.*method)(arguments...); },
        [&](HeldTensors& held) -> Checker::Start {
          std::tuple own{held.take(arguments)...};  // Braces keep the order.
          return [method, own = std::move(own)](Backend& to, Rank) mutable {
            return std::apply([&](auto&... each) { return (to.*method)(each...); }, own);
          };
        });
  }

  int tagFor(int given) {
    return isNccl(checker_->traits().backendRules) ? checker_->gpuPath().p2pTag() : given;
  }

  std::optional<Checker> checker_;  ///< Empty only in the destructor.
};

}  // namespace checked_nccl
