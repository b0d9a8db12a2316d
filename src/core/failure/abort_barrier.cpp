#include "core/failure/abort_barrier.hpp"

#include "core/base/check.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

/// Of the decision that ends it, which overrides any other.
constexpr Round kLastRound{UINT64_MAX};

void unite(std::vector<Id>& all, const std::vector<Id>& more) {
  std::vector<Id> both;
  std::ranges::set_union(all, more, std::back_inserter(both));
  all = std::move(both);
}

void takeIn(Readiness& all, const Readiness& more) {
  if (more.epoch > all.epoch) {
    all.epoch = more.epoch;
    all.reached = all.clear = {};
  }
  if (more.epoch == all.epoch) {
    unite(all.reached, more.reached);
    unite(all.clear, more.clear);
  }
}

void mergeReadiness(Content& content, const Content& more) {
  auto& all = std::get<Readiness>(content);
  const auto& other = std::get<Readiness>(more);
  all.ready = all.ready && other.ready;
  all.changed = all.changed || other.changed;
  all.agreed = all.agreed || other.agreed;
  unite(all.near, other.near);
  takeIn(all, other);
}

}  // namespace

AbortBarrier::Progress::Progress(AbortBarrier& barrier, Id lane)
    : gather(barrier.peers_, {Topic::Kind::Abort, lane},
             {.members = &members, .merge = mergeReadiness, .isOut = [this, &barrier](Rank rank) {
                return absent.contains(rank) || barrier.isOut(rank);
              }}) {}

void AbortBarrier::join(const LaneSpec& lane, Time now) {
  if (Progress& progress = progressOf(lane.id); progress.members.empty()) {
    progress.members = lane.members;
    progress.heard = now;
  }
}

void AbortBarrier::set(Id lane, bool hasWork, bool ready) {
  lanes_.at(lane).hasWork = hasWork;
  lanes_.at(lane).ready = ready;
}

bool AbortBarrier::holdsAborts() const {
  return std::ranges::count_if(lanes_, [](const auto& entry) { return entry.second.hasWork; }) > 1;
}

bool AbortBarrier::isOut(Rank rank) const {
  constexpr Time kTeardown = std::chrono::seconds(5);
  const Departure* left = peers_.departure(rank);
  if (left == nullptr || !left->finalStatus) {
    return left != nullptr;
  }
  // One that has only destroyed its groups keeps its GPU. A process that is being ended sends its
  // final status while its program is still blocked.
  const Status& last = *left->finalStatus;
  return last.holdsAborts ? last.exiting && now_ > left->at + kTeardown
                          : !last.stuckBehind || now_ > left->at + kFinalStatusLimit + kTick;
}

/// A rank that does not have the lane has no work in it, and knows no members to answer with.
bool AbortBarrier::declines(Rank asker, const Topic& topic, bool open) {
  if (open || (knows(topic.lane) && !lanes_.at(topic.lane).members.empty())) {
    progressOf(topic.lane);
    return false;
  }
  RARE_BRANCH("a rank that has closed a lane stays out of its abort");
  peers_.send(asker, Answer{topic, {}, peers_.self()});
  return true;
}

void AbortBarrier::receive(Rank from, const Question& question, bool open) {
  declines(from, question.topic, open);
}

void AbortBarrier::receive(const Answer& answer, bool open, Time now) {
  const Id lane = answer.topic.lane;
  if (!std::holds_alternative<Readiness>(answer.content)) {
    progressOf(lane).absent.insert(answer.from);
  } else if (!declines(answer.from, answer.topic, open)) {
    progressOf(lane).gather.receive(answer);
    coordinate(lane, progressOf(lane), now);
  }
}

void AbortBarrier::receive(const Decision& decision, Time now) {
  const auto found = lanes_.find(decision.topic.lane);
  if (found == lanes_.end() || found->second.members.empty()) {
    return;
  }
  if (Progress& progress = found->second; progress.gather.decide(decision)) {
    progress.decided = std::get<Readiness>(decision.content);
    progress.round = decision.round.number + 1;
    progress.answered = false;
    progress.heard = now;
    departures_ == 0 ? void() : repeatDecision(progress);
  }
}

/// A member that has gone may have passed the last decision to only some.
void AbortBarrier::repeatDecision(Progress& progress) {
  if (const std::optional<Decision>& last = progress.gather.decision()) {
    progress.gather.passDown(*last);
    if (const std::optional<Rank> above = progress.gather.parent()) {
      peers_.send(*above, *last);
    }
  }
}

void AbortBarrier::tick(Time now) {
  now_ = now;
  const auto out = static_cast<std::size_t>(std::ranges::count_if(
      peers_.departures(), [&](auto& gone) { return !lanes_.empty() && isOut(gone.first); }));
  const bool fewer = std::exchange(departures_, out) != out;
  for (auto& [lane, progress] : lanes_) {
    if (progress.members.empty()) {
      continue;
    }
    fewer ? repeatDecision(progress) : void();
    if (!progress.decided.agreed && !std::exchange(progress.answered, true)) {
      answer(lane, progress);
    }
    coordinate(lane, progress, now);
  }
}

void AbortBarrier::answer(Id lane, Progress& progress) {
  Readiness own{.ready = progress.ready};
  for (const auto& [id, other] : lanes_) {
    const bool near = progress.hasWork && other.hasWork;
    near ? own.near.push_back(id) : void();
    near || id == lane ? takeIn(own, other.decided) : void();
    own.agreed = own.agreed ||
                 (other.decided.agreed && std::ranges::binary_search(other.decided.clear, lane));
  }
  const auto before = std::exchange(progress.basis, {departures_, own.near});
  own.changed = before.first != departures_ || !std::ranges::includes(own.near, before.second);
  progress.gather.answer({progress.round}, std::move(own));
}

void AbortBarrier::coordinate(Id lane, Progress& progress, Time now) {
  const auto result = progress.members.empty() ? std::nullopt : progress.gather.take();
  if (!result) {
    return;
  }
  Readiness all = std::get<Readiness>(progress.gather.merged(result->answers));
  if (all.changed) {  // This round too may have an answer from a member that has gone since.
    RARE_BRANCH("a chain of lanes may have broken, so what was heard of it is dropped");
    takeIn(all, {.epoch = all.epoch + 1});
  } else {
    unite(all.reached, all.near);
    // It takes two rounds: a member's readiness may fail a group, which another must then hear.
    if (all.ready && progress.decided.ready) {
      unite(all.clear, {lane});
    }
  }
  all.agreed = all.agreed || (std::ranges::binary_search(all.clear, lane) &&
                              std::ranges::includes(all.clear, all.reached));
  receive({.topic = progress.gather.topic(),
           .round = all.agreed ? kLastRound : result->round,
           .content = std::move(all)},
          now);
}

}  // namespace checked_nccl
