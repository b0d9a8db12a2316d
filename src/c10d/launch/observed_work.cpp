#include "c10d/launch/observed_work.hpp"

namespace checked_nccl {
namespace {

using c10::ivalue::Future;

class ObservedWork final : public ForwardingWork {
 public:
  /// A recv from any source has no `id` but is `unplaced`, until it is known whose message it took.
  ObservedWork(std::shared_ptr<Channel> channel, WorkPtr inner, std::optional<CallId> id,
               CallPtr unplaced)
      : ForwardingWork(-1, inner->retrieveOpType()),
        channel_(std::move(channel)),
        inner_(std::move(inner)),
        id_(id),
        unplaced_(std::move(unplaced)) {
    if (id_ && !id_->transfer) {
      followFuture(*id_);
    }
  }
  ObservedWork(const ObservedWork&) = delete;
  ObservedWork& operator=(const ObservedWork&) = delete;

  ~ObservedWork() override {
    if (id_ && !future_ && !waited_) {
      interpreter().unlocked([&] { observation().drop(*id_); });
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    bool ended = false;
    interpreter().unlocked([&] {
      const auto limit = timeout > kNoTimeout ? std::optional(clampedTime(timeout)) : std::nullopt;
      try {
        const auto waiting = id_ && !isOver() ? observation().waitIn(*id_, limit) : nullptr;
        ended = inner_->wait(timeout);
      } catch (const std::exception&) {
        if (id_ && !future_ && !waited_.exchange(true)) {
          observation().fail(*id_);
        }
        throw;
      }
      if (ended && !future_ && !waited_.exchange(true)) {
        noteEnd();
      }
    });
    Work::synchronize();  // Takes this Work out of the registry of functional collectives.
    return ended;
  }

  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void synchronize() override { inner_->synchronize(); }
  void abort() override { inner_->abort(); }
  float getDuration() const override { return inner_->getDuration(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
  c10::intrusive_ptr<Future> getFutureResult() override { return inner_->getFutureResult(); }

  c10::intrusive_ptr<Future> getFuture() override {
    if (id_ && future_) {
      interpreter().unlocked(
          [&] { observation().noteFuture(*id_, std::as_bytes(std::span(future_.get(), 1))); });
    }
    return inner_->getFuture();
  }

 private:
  Observation& observation() const { return *channel_->observation(); }
  WorkPtr launched() const override { return inner_; }
  bool makesFutures() const override { return false; }
  bool isOver() const { return future_ && future_->completed(); }

  void followFuture(const CallId& id) {
    try {
      future_ = inner_->getFuture();
    } catch (const c10::Error&) {  // It has none, and ends when it is waited for.
      return;
    }
    future_->addCallback([id, weak = std::weak_ptr(channel_)](Future& ended) {
      if (const std::shared_ptr<Channel> channel = weak.lock()) {
        ended.hasError() ? channel->observation()->fail(id) : channel->observation()->end(id);
      }
    });
  }

  void noteEnd() {
    std::optional<CallId> id = id_;
    if (unplaced_) {
      Call call = *unplaced_;
      call.peer = channel_->members().at(static_cast<std::size_t>(inner_->sourceRank()));
      id = observation().begin(std::make_shared<const Call>(std::move(call)));
    }
    if (id) {
      observation().end(*id);
    }
  }

  const std::shared_ptr<Channel> channel_;
  const WorkPtr inner_;
  const std::optional<CallId> id_;
  const CallPtr unplaced_;
  c10::intrusive_ptr<Future> future_;
  std::atomic<bool> waited_ = false;
};

/// The caller is about to wait for the call anyway, and gets any error then.
void awaitValues(Observation& observation, const CallId& id, c10d::Work& work, ValueProbe& probe) {
  try {
    const std::shared_ptr<void> waiting = observation.waitIn(id);
    work.wait();
  } catch (const std::exception&) {
    return observation.fail(id);
  }
  try {
    observation.end(id, probe.finish());
  } catch (const std::exception& error) {
    observation.giveUp(cat("a call's values could not be read: ", firstLine(error.what())));
  }
}

}  // namespace

WorkPtr observeOnCpu(const std::shared_ptr<Channel>& channel, const StepCall& call,
                     FunctionRef<WorkPtr()> now, std::optional<Time> timeout, ValueProbe* probe) {
  Observation& observation = *channel->observation();
  const bool fromAny = call->op == Op::Recv && call->peer == kAnyRank;
  const std::optional<CallId> id = fromAny ? std::nullopt : observation.begin(call, timeout);
  WorkPtr work;
  try {
    work = now();
  } catch (const std::exception&) {
    if (id) {
      observation.fail(*id, firstLineOf(std::current_exception()));
    }
    throw;
  }
  if (id && !work) {
    observation.end(*id);
  } else if (id && probe != nullptr) {
    awaitValues(observation, *id, *work, *probe);
  } else if (work && (id || fromAny)) {
    return c10::make_intrusive<ObservedWork>(channel, std::move(work), id,
                                             fromAny ? call.whole() : nullptr);
  }
  return work;
}

}  // namespace checked_nccl
