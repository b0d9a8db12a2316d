#include "core/failure/own_status.hpp"

#include "core/base/check.hpp"

namespace checked_nccl {

void OwnStatus::noteCreation(const std::string& name, CallPtr call) {
  constexpr std::size_t kMostKept = 256;
  creations_.emplace_front(name, std::move(call));
  creations_.resize(std::min(creations_.size(), kMostKept));
}

void OwnStatus::noteRaised(std::optional<Raised> raised) {
  if (raised && raised->unrelated) {
    cause_.reset();
  }
  if (raised || !exiting_) {
    raised_ = std::move(raised);
  }
}

std::uint64_t OwnStatus::beginWait(std::int64_t thread, const CallId& id, bool bounded, Time now) {
  Lane* lane = lanes_.find(id.lane);
  if (lane != nullptr && id.transfer && lane->closing()) {
    bounded = true;  // A closing lane gives up a send that would deadlock it.
  } else if (lane != nullptr && id.transfer) {
    lane->mailbox().markWaited(id.number, now);
  }
  waiters_.push_back({++activity_, thread, id, bounded});
  return activity_;
}

void OwnStatus::endWait(std::uint64_t handle) {
  ++activity_;
  const auto waiter = std::ranges::find(waiters_, handle, &Waiter::handle);
  INVARIANT(waiter != waiters_.end());
  const CallId id = waiter->call;
  waiters_.erase(waiter);
  if (Lane* lane = lanes_.find(id.lane); lane != nullptr && id.transfer) {
    lane->mailbox().markWaited(id.number, std::nullopt);
  }
}

std::optional<Wait> OwnStatus::describeWait(std::int64_t thread, const CallId& id) {
  const Lane* lane = lanes_.find(id.lane);
  const CallPtr call =
      lane != nullptr && !(lane->failed() && lane->isOver(id)) ? lane->call(id) : nullptr;
  if (!call) {
    return std::nullopt;
  }
  return Wait{.thread = thread,
              .callId = id,
              .call = call,
              .bounded = lane->spec().policy.mayEndEarly(*call),
              .matched = lane->isMatched(id),
              .posted = lane->postedAt(id)};
}

StatusPtr OwnStatus::answer(const StatusQuery& query) {
  Status status{.rank = self_,
                .activity = activity_,
                .busy = callbacks_ > 0,
                .exiting = exiting_,
                .raised = raised_,
                .afterBackendError = raised_ && brokenLane_ != 0,
                .cause = cause_};
  const auto asked = [&](Id lane) {
    const auto found = std::ranges::find(query.about, lane, &CallId::lane);
    return found == query.about.end() ? std::nullopt : std::optional(*found);
  };
  for (const auto& [id, lane] : lanes_) {
    LaneStatus& described = status.lanes.emplace_back(lane.status(asked(id), query.history));
    status.busy = status.busy || lane.running();
    for (const CallId& subject : query.about) {  // A lane can have several pending calls at once.
      if (subject.lane == id && !subject.transfer && lane.call(subject)) {
        Numbered call = lane.numbered(subject.number, query.history);
        const auto given = std::ranges::find(described.calls, subject.number, &Numbered::seq);
        (given != described.calls.end() ? *given : described.calls.emplace_back()) =
            std::move(call);
      }
    }
  }
  for (const LaneStatus& lane : lanes_.recentlyClosed()) {
    // Even unasked, or a rank that still waits in this lane would seem to wait for this one.
    status.lanes.push_back(asked(lane.id) ? lane
                                          : LaneStatus{lane.id, lane.group, lane.name, lane.posted,
                                                       lane.finished, lane.stage});
  }
  if (status.afterBackendError && !status.cause) {  // The report on that call is why it leaves.
    const auto closed = std::ranges::find(lanes_.recentlyClosed(), brokenLane_, &LaneStatus::id);
    const Lane* open = lanes_.find(brokenLane_);
    status.cause = open != nullptr                           ? open->failure().report
                   : closed != lanes_.recentlyClosed().end() ? closed->failure
                                                             : nullptr;
  }
  for (const CallId& subject : query.about) {
    if (lanes_.wasClosed(subject.lane) && status.lane(subject.lane) == nullptr) {
      status.forgotten.push_back(subject.lane);
    }
  }
  for (const Waiter& waiter : waiters_) {
    if (std::optional<Wait> wait = describeWait(waiter.thread, waiter.call)) {
      wait->bounded = wait->bounded || waiter.bounded;
      status.waits.push_back(std::move(*wait));
    } else {
      status.busy = true;  // Its call has ended, so the thread is about to go on.
    }
  }
  for (const auto& [name, call] : creations_) {
    if (name == query.creation && !status.creation) {
      status.creation = call;
    }
  }
  if (query.threads) {
    status.sample = environment_.sampleThreads();
  }
  status.models = models_.at(query.about);
  environment_.complete(status);
  std::ranges::stable_sort(status.queue, {}, &Wait::launch);
  for (LaneStatus& lane : status.lanes) {
    const auto here = [&](const Wait& wait) { return wait.callId.lane == lane.id; };
    if (!asked(lane.id) &&
        (std::ranges::any_of(status.waits, here) || std::ranges::any_of(status.queue, here))) {
      lane.members = lanes_.find(lane.id)->spec().members;
    }
    if (const Lane* open = query.survey ? lanes_.find(lane.id) : nullptr) {
      lane.pace = open->pace(status.now);
      lane.coverage = open->coverage().rows();
    }
  }
  return std::make_shared<const Status>(std::move(status));
}

StatusPtr OwnStatus::farewell() {
  StatusQuery everything{.history = true};
  for (const auto& [id, lane] : lanes_) {
    everything.about.push_back({id, lane.collectives().next()});
  }
  for (const LaneStatus& lane : lanes_.recentlyClosed()) {
    everything.about.push_back({lane.id});
  }
  return answer(everything);
}

}  // namespace checked_nccl
