#include "c10d/process_group_checked.hpp"

#include <ATen/record_function.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "c10d/checked_work.hpp"

namespace checked_nccl {
namespace {

using c10d::OpType;

OpType opTypeOf(Op op) {
  switch (op) {
    case Op::AllReduceCoalesced:
      return OpType::ALLREDUCE_COALESCED;
    case Op::AllGatherCoalesced:
    case Op::AllGatherIntoTensorCoalesced:
      return OpType::ALLGATHER_COALESCED;
    default:
      break;
  }
  constexpr std::array<std::pair<Op, OpType>, 13> kFamilies = {{
      {Op::AllReduce, OpType::ALLREDUCE},
      {Op::Broadcast, OpType::BROADCAST},
      {Op::Reduce, OpType::REDUCE},
      {Op::AllGather, OpType::ALLGATHER},
      {Op::Gather, OpType::GATHER},
      {Op::GatherIntoTensor, OpType::GATHER},
      {Op::Scatter, OpType::SCATTER},
      {Op::ReduceScatter, OpType::REDUCE_SCATTER},
      {Op::AllToAll, OpType::ALLTOALL},
      {Op::AllToAllSingle, OpType::ALLTOALL},
      {Op::Barrier, OpType::BARRIER},
      {Op::Send, OpType::SEND},
      {Op::Recv, OpType::RECV},
  }};
  const auto* found = std::ranges::find(kFamilies, info(op).family, &std::pair<Op, OpType>::first);
  return found == kFamilies.end() ? OpType::UNKNOWN : found->second;
}

std::optional<Time> ownTimeout(std::chrono::milliseconds timeout) {
  return timeout == c10d::kUnsetTimeout ? std::nullopt : std::optional(clampedTime(timeout));
}

}  // namespace

void StoreAdapter::set(const std::string& key, const std::string& value) {
  store_->set(key, value);
}

std::optional<std::vector<std::string>> StoreAdapter::tryGet(const std::vector<std::string>& keys) {
  if (!store_->check(keys)) {
    return std::nullopt;
  }
  std::vector<std::string> values;
  for (const std::vector<uint8_t>& bytes : store_->multiGet(keys)) {
    values.emplace_back(bytes.begin(), bytes.end());
  }
  return values;
}

std::string StoreAdapter::claim(const std::string& key, const std::string& value) {
  try {
    return store_->compareSet(key, "", value);
  } catch (const std::exception&) {
    return value;  // A store written in Python may lack this, and the group works without it.
  }
}

CallPtr attribute(Call call, const Channel& channel) {
  Caller caller = interpreter().caller(channel.group(), call);
  call.site = std::move(caller.site);
  call.purpose = std::move(caller.purpose);
  if (caller.context) {
    call.label = caller.context->label;
    call.anyLabel = caller.context->anyLabel;
    call.unchecked = caller.context->unchecked;
    call.parameters = caller.context->parameters;
  }
  return std::make_shared<const Call>(std::move(call));
}

ProcessGroupChecked::ProcessGroupChecked(BackendPtr inner, std::shared_ptr<Channel> channel,
                                         Dialect dialect, c10::DeviceType device,
                                         std::shared_ptr<void> owner)
    : ForwardingBackend(std::move(inner)),
      channel_(std::move(channel)),
      dialect_(dialect),
      device_(device),
      describer_(dialect, channel_->members(), static_cast<std::size_t>(getRank())),
      owner_(std::move(owner)) {
  channel_->onAbort([owner = owner_, backend = inner_] { backend->abort(); });
}

ProcessGroupChecked::~ProcessGroupChecked() {
  // Gloo's destructor joins threads that may be waiting for the GIL.
  interpreter().unlocked([&] {
    try {
      leave(std::nullopt, {});
    } catch (const std::exception&) {  // Interrupted, with work still in flight.
      std::ignore = inner_.release();
    }
    inner_.reset();
  });
}

template <typename Describe>
WorkPtr ProcessGroupChecked::run(Describe describe, at::TensorList outputs, at::TensorList sample,
                                 std::chrono::milliseconds timeout, Start start) {
  passSettingsInward();
  Call call;
  try {
    call = describe();
  } catch (const Malformed& error) {
    // NCCL makes all its checks on the calling thread, so it can refuse the call in its own words.
    TORCH_CHECK(dialect_ == Dialect::Nccl, error.what());
    return start(*inner_, kAnyRank);
  }
  const c10::DeviceType device = sample.empty() ? device_ : sample.front().device().type();
  call.device = c10::DeviceTypeName(device, true);
  return device == c10::kCPU
             ? follow(std::move(call), outputs, ownTimeout(timeout), std::move(start))
             : pass(std::move(call), ownTimeout(timeout), start);
}

WorkPtr ProcessGroupChecked::follow(Call call, at::TensorList outputs, std::optional<Time> timeout,
                                    Start start) {
  const Launch policy = channel_->job()->settings().launch.value_or(Launch::Defer);
  const Op op = call.op;
  const bool transfer = op == Op::Send || op == Op::Recv;
  call.mayRunAhead = policy != Launch::Defer && !transfer;
  CallPtr made = attribute(std::move(call), *channel_);
  // A wait for one peer's message must not queue behind a wait for another's.
  const Rank peer = transfer ? made->peer : kAnyRank;
  std::shared_ptr<Completion> completion;
  {
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<Completion>& slot = completions_[{op, peer}];
    completion = slot = slot ? slot : std::make_shared<Completion>();
  }
  const auto operation = std::make_shared<InnerOperation>(
      [inner = inner_, start = std::move(start)](Rank sender) { return start(*inner, sender); },
      std::move(completion), outputs.vec(), made->unchecked);
  interpreter().unlocked([&] { channel_->submit(std::move(made), operation, policy, timeout); });
  return c10::make_intrusive<CheckedWork>(getRank(), opTypeOf(op), channel_, operation);
}

/// A GPU call is launched on its own thread and stream, and its Work is returned untouched.
WorkPtr ProcessGroupChecked::pass(Call call, std::optional<Time> timeout, const Start& start) {
  const bool watch = channel_->job()->settings().launch == Launch::Watch;
  call.mayRunAhead = true;
  CallPtr made = attribute(std::move(call), *channel_);
  WorkPtr work;
  interpreter().unlocked([&] {
    channel_->pass(
        std::move(made), [&] { work = start(*inner_, kAnyRank); },
        watch ? Time{} : Channel::kGatePatience, timeout);
  });
  return work;
}

WorkPtr ProcessGroupChecked::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return run([&] { return describer_.allReduce(tensors, options.reduceOp); }, tensors, tensors,
             options.timeout,
             [=](Backend& to, Rank) mutable { return to.allreduce(tensors, options); });
}

WorkPtr ProcessGroupChecked::allreduce_sparse(Tensors& tensors,
                                              const c10d::AllreduceOptions& options) {
  return run([&] { return describer_.allReduce(tensors, options.reduceOp); }, tensors, tensors,
             options.timeout,
             [=](Backend& to, Rank) mutable { return to.allreduce_sparse(tensors, options); });
}

WorkPtr ProcessGroupChecked::allreduce_coalesced(Tensors& tensors,
                                                 const c10d::AllreduceCoalescedOptions& options) {
  return run([&] { return describer_.allReduceCoalesced(tensors, options.reduceOp); }, tensors,
             tensors, options.timeout,
             [=](Backend& to, Rank) mutable { return to.allreduce_coalesced(tensors, options); });
}

WorkPtr ProcessGroupChecked::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return run([&] { return describer_.broadcast(tensors, options); }, tensors, tensors,
             options.timeout,
             [=](Backend& to, Rank) mutable { return to.broadcast(tensors, options); });
}

WorkPtr ProcessGroupChecked::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run([&] { return describer_.reduce(tensors, options); }, tensors, tensors, options.timeout,
             [=](Backend& to, Rank) mutable { return to.reduce(tensors, options); });
}

WorkPtr ProcessGroupChecked::allgather(TensorLists& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) {
  return run([&] { return describer_.allGather(outputs, inputs); }, {}, inputs, options.timeout,
             [=](Backend& to, Rank) mutable { return to.allgather(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::_allgather_base(at::Tensor& output, at::Tensor& input,
                                             const c10d::AllgatherOptions& options) {
  return run([&] { return describer_.allGatherIntoTensor(Op::AllGatherIntoTensor, output, input); },
             output, input, options.timeout,
             [=](Backend& to, Rank) mutable { return to._allgather_base(output, input, options); });
}

WorkPtr ProcessGroupChecked::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  return run(
      [&] { return describer_.allGatherCoalesced(outputs, inputs); }, {}, inputs, options.timeout,
      [=](Backend& to, Rank) mutable { return to.allgather_coalesced(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::allgather_into_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  return run(
      [&] {
        return describer_.allGatherIntoTensor(Op::AllGatherIntoTensorCoalesced, outputs, inputs);
      },
      outputs, inputs, options.timeout,
      [=](Backend& to, Rank) mutable {
        return to.allgather_into_tensor_coalesced(outputs, inputs, options);
      });
}

WorkPtr ProcessGroupChecked::gather(TensorLists& outputs, Tensors& inputs,
                                    const c10d::GatherOptions& options) {
  return run([&] { return describer_.gather(outputs, inputs, options.rootRank); }, {}, inputs,
             options.timeout,
             [=](Backend& to, Rank) mutable { return to.gather(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::checkedGatherSingle(const at::Tensor& output, const at::Tensor& input,
                                                 const c10d::GatherOptions& options, Start start) {
  return run([&] { return describer_.gatherIntoTensor(output, input, options.rootRank); }, output,
             input, options.timeout, std::move(start));
}

WorkPtr ProcessGroupChecked::scatter(Tensors& outputs, TensorLists& inputs,
                                     const c10d::ScatterOptions& options) {
  return run([&] { return describer_.scatter(outputs, inputs, options.rootRank); }, outputs,
             outputs, options.timeout,
             [=](Backend& to, Rank) mutable { return to.scatter(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                            const c10d::ReduceScatterOptions& options) {
  return run(
      [&] { return describer_.reduceScatter(outputs, inputs, options.reduceOp); }, outputs, outputs,
      options.timeout,
      [=](Backend& to, Rank) mutable { return to.reduce_scatter(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                  const c10d::ReduceScatterOptions& options) {
  return run(
      [&] {
        return describer_.reduceScatterTensor(Op::ReduceScatterTensor, output, input,
                                              options.reduceOp);
      },
      output, input, options.timeout,
      [=](Backend& to, Rank) mutable { return to._reduce_scatter_base(output, input, options); });
}

WorkPtr ProcessGroupChecked::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return run(
      [&] {
        return describer_.reduceScatterTensor(Op::ReduceScatterTensorCoalesced, outputs, inputs,
                                              options.reduceOp);
      },
      outputs, inputs, options.timeout,
      [=](Backend& to, Rank) mutable {
        return to.reduce_scatter_tensor_coalesced(outputs, inputs, options);
      });
}

WorkPtr ProcessGroupChecked::alltoall(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllToAllOptions& options) {
  return run([&] { return describer_.allToAll(outputs, inputs); }, outputs, inputs, options.timeout,
             [=](Backend& to, Rank) mutable { return to.alltoall(outputs, inputs, options); });
}

WorkPtr ProcessGroupChecked::alltoall_base(at::Tensor& output, at::Tensor& input,
                                           std::vector<int64_t>& outputSplits,
                                           std::vector<int64_t>& inputSplits,
                                           const c10d::AllToAllOptions& options) {
  return run([&] { return describer_.allToAllSingle(output, input, outputSplits, inputSplits); },
             output, input, options.timeout,
             [=](Backend& to, Rank) mutable {
               return to.alltoall_base(output, input, outputSplits, inputSplits, options);
             });
}

WorkPtr ProcessGroupChecked::barrier(const c10d::BarrierOptions& options) {
  return run([] { return Call{.op = Op::Barrier}; }, {}, {}, options.timeout,
             [=](Backend& to, Rank) { return to.barrier(options); });
}

void ProcessGroupChecked::monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) {
  CallPtr call = attribute({.op = Op::MonitoredBarrier}, *channel_);
  // As on Gloo, only the first rank's clock counts.
  const auto timeout = getRank() == 0 ? ownTimeout(options.timeout) : std::nullopt;
  interpreter().unlocked([&] {
    channel_->pass(
        std::move(call), [&] { inner_->monitoredBarrier(options, waitAllRanks); }, kForever,
        timeout);
  });
}

WorkPtr ProcessGroupChecked::send(Tensors& tensors, int destination, int tag) {
  return run([&] { return describer_.transfer(Op::Send, tensors, destination, tag); }, tensors,
             tensors, c10d::kUnsetTimeout,
             [=](Backend& to, Rank) mutable { return to.send(tensors, destination, tag); });
}

WorkPtr ProcessGroupChecked::recv(Tensors& tensors, int source, int tag) {
  return run([&] { return describer_.transfer(Op::Recv, tensors, source, tag); }, tensors, tensors,
             c10d::kUnsetTimeout,
             [=](Backend& to, Rank) mutable { return to.recv(tensors, source, tag); });
}

WorkPtr ProcessGroupChecked::recvAnysource(Tensors& tensors, int tag) {
  return run([&] { return describer_.transfer(Op::Recv, tensors, std::nullopt, tag); }, tensors,
             tensors, c10d::kUnsetTimeout,
             [tensors, tag, channel = channel_](Backend& to, Rank sender) mutable {
               if (sender == kAnyRank) {
                 return to.recvAnysource(tensors, tag);
               }
               // It must take the very message that was checked, but profiles as what the user
               // asked for.
               at::RecordFunction event(at::RecordScope::USER_SCOPE);
               if (event.isActive()) {
                 const std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
                 event._setAsync();
                 event.before(to.getBackendName() + ":recvAnySource",
                              c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
               }
               const Ranks& members = channel->members();
               const auto index = std::ranges::find(members, sender) - members.begin();
               return to.recv(tensors, static_cast<int>(index), tag);
             });
}

BackendPtr ProcessGroupChecked::split(const c10::intrusive_ptr<c10d::Store>& store,
                                      const std::vector<int>& ranks,
                                      const c10::intrusive_ptr<Options>& options) {
  passSettingsInward();
  BackendPtr child = inner_->split(store, ranks, options);
  if (!child) {
    return nullptr;
  }
  ChannelSpec spec{.name = options->group_name,
                   .description = descriptionOf(*options),
                   .device = c10::DeviceTypeName(device_, true),
                   .timeout = clampedTime(options->timeout),
                   .tagsMatter = dialect_ != Dialect::Nccl};
  for (const int index : ranks) {
    spec.members.push_back(channel_->members().at(static_cast<std::size_t>(index)));
  }
  return c10::make_intrusive<ProcessGroupChecked>(std::move(child), channel_->job()->open(spec),
                                                  dialect_, device_);
}

void ProcessGroupChecked::setTimeout(std::chrono::milliseconds timeout) {
  inner_->setTimeout(timeout);
  channel_->setTimeout(clampedTime(timeout));
}

void ProcessGroupChecked::extendTimeout(std::chrono::milliseconds extra) {
  channel_->extendTimeout(clampedTime(extra));
}

Channel::Closed ProcessGroupChecked::leave(const std::optional<Raised>& raised, Stack at) {
  Channel::Closed closed = channel_->close(raised, std::move(at));
  if (closed.stranded) {
    // Its destructor would wait for that work, so it is kept until the process ends.
    std::ignore = BackendPtr(inner_).release();
  }
  return closed;
}

void ProcessGroupChecked::shutdown() {
  const std::optional<Raised> raised = interpreter().raised();
  Stack at = interpreter().caller(0, {}).site->stack;
  Channel::Closed closed;
  interpreter().unlocked([&] {
    closed = leave(raised, std::move(at));
    if (!closed.failed && !closed.stranded) {
      inner_->shutdown();
    } else if (!channel_->job()->inherited()) {  // A clean shutdown would wait for the peers.
      Workers::instance().run([owner = owner_, backend = inner_] { backend->abort(); });
    }
  });
  if (closed.unseen) {
    std::rethrow_exception(interpreter().error(closed.unseen));
  }
}

void ProcessGroupChecked::abort() {
  const Raised raised = interpreter().raised().value_or(
      Raised{"nothing, but aborted the group", interpreter().caller(0, {}).site->stack});
  interpreter().unlocked([&] {
    inner_->abort();
    leave(raised, {});
  });
}

}  // namespace checked_nccl
