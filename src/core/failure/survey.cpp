#include "core/failure/survey.hpp"

#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

constexpr Time kBetweenLooks = std::chrono::milliseconds(120);

/// A rank only begins to look at its threads when it is asked. One that keeps making calls is
/// placed well enough by the latest.
bool owesItsPlace(const Snapshot::Entry& entry) {
  const Status* status = entry.presence == Presence::Answered ? entry.status.get() : nullptr;
  if (status == nullptr || status->sample || !status->waits.empty() || status->exiting) {
    return false;
  }
  const Pace* latest = latestPace(*status);
  return latest == nullptr || status->now > latest->lastAt + kBetweenLooks;
}

}  // namespace

void Survey::begin(Time now) {
  if (!began_) {
    began_ = nextRound_ = now;
    advance(now);
  }
}

void Survey::ask(Time now) {
  StatusQuery query{.threads = true, .survey = true};
  for (const auto& [id, lane] : lanes_) {  // So that no answer lists these lanes' members.
    query.about.push_back({.lane = id, .transfer = true});
  }
  const Ranks known = peers_.known();
  round_.begin(std::move(query), {known.begin(), known.end()}, {}, kSilence, now);
  nextRound_ = now + kBetweenLooks;
}

void Survey::receive(const Answer& answer, Time now) {
  if (round_.receive(answer, now)) {
    advance(now);
  }
}

void Survey::advance(Time now) {
  constexpr Time kLastLook = std::chrono::milliseconds(800);
  if (began_ && !round_.running() && now >= nextRound_) {
    ask(now);
  }
  std::optional<StatusRound::Result> result = round_.advance(now);
  if (!result || !began_) {
    return;
  }
  if (now < *began_ + kLastLook &&
      (!result->complete ||
       std::ranges::any_of(
           result->snapshot.ranks, [](const auto& entry) { return owesItsPlace(entry.second); }))) {
    return;
  }
  began_.reset();
  Sight& sight = sight_.emplace(Sight{std::move(result->snapshot)});
  for (const auto& [id, lane] : lanes_) {
    sight.members[id] = lane.spec().members;
  }
}

}  // namespace checked_nccl
