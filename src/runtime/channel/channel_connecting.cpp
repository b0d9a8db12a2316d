// A lane whose inner backend connects only once some member needs it.

#include <algorithm>
#include <utility>

#include "runtime/channel/channel.hpp"
#include "runtime/job/job.hpp"
#include "runtime/process/interpreter.hpp"

namespace checked_nccl {

void Channel::connectLate(std::shared_ptr<LateConnection> connection) {
  const Lock lock = enter();
  connection_ = std::move(connection);
  if (connectRequested_) {
    connection_->start();
  }
}

void Channel::connectRequested() {
  connectRequested_ = true;
  if (connection_) {
    connection_->start();
  }
}

bool Channel::mayConnect() const {
  return lane_ != nullptr && !failure_ && std::ranges::none_of(members_, [&](Rank rank) {
           return job_->node_.departure(rank) != nullptr;
         });
}

void Channel::connect() {
  Lock lock = enter();
  raiseIfOver(lock);
  const std::shared_ptr<LateConnection> connection = connection_;
  job_->node_.askToConnect(*lane_);
  job_->dispatch(lock);
  lock.unlock();
  const bool connected = connection->await([&] {
    interpreter().checkInterrupt();
    Lock again = enter();
    raiseIfOver(again);
    return !mayConnect();
  });
  if (!connected) {
    throw std::runtime_error(
        "checked_nccl: NCCL cannot connect, since a rank left this group before any had used a GPU "
        "in it. Call torch.cuda.set_device before init_process_group.");
  }
}

/// On plain NCCL the others could go on without this rank, so one that uses a GPU connects first.
/// Returns false if the backend is left in the middle of that.
bool Channel::connectBeforeLeaving(bool inError) {
  Lock lock(job_->mutex_);
  const std::shared_ptr<LateConnection> connection = connection_;
  if (!connection || inError || !mayConnect()) {
    return !connection || !connectRequested_ || connection->connected();
  }
  lock.unlock();
  if (connection->connected() || connection->decline()) {
    return true;
  }
  try {
    connect();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): this rank does not need it.
  }
  return connection->connected();
}

}  // namespace checked_nccl
