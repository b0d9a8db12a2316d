#include "core/failure/status_round.hpp"

namespace checked_nccl {

void StatusRound::begin(StatusQuery query, std::set<Rank> scope, const std::set<Rank>& direct,
                        Time silence, Time now) {
  std::ranges::copy_if(scope, std::back_inserter(query.vanished),
                       [&](Rank rank) { return peers_.vanished(rank); });
  query_ = std::move(query);
  silence_ = silence;
  gather_.ask(query_, std::move(scope), direct, silence, now);
}

StatusAnswer StatusRound::answer(const StatusQuery& query) {
  StatusAnswer answer{own_.answer(query)};
  for (const Rank rank : query.vanished) {
    if (const Departure* gone = peers_.departure(rank); gone != nullptr && gone->farewell) {
      RARE_BRANCH("a farewell is passed on");
      answer.farewells.push_back(gone->farewell);
    }
  }
  return answer;
}

bool StatusRound::receive(const Answer& answer, Time now) {
  for (const StatusPtr& farewell : std::get<StatusAnswer>(answer.content).farewells) {
    peers_.noteGone(farewell->rank, {now, farewell});
  }
  gather_.receive(answer, now);
  return gather_.allAnswered();
}

std::optional<StatusRound::Result> StatusRound::advance(Time now) {
  const std::optional<Gather::Result> gathered = gather_.take(now);
  if (!gathered) {
    return std::nullopt;
  }
  Result result{std::move(query_), {.self = peers_.self()}};
  auto& ranks = result.snapshot.ranks;
  ranks[peers_.self()] = {Presence::Answered, own_.answer(result.query)};
  for (const auto& [rank, content] : gathered->answers) {
    ranks[rank] = {Presence::Answered, std::get<StatusAnswer>(content).status};
  }
  for (const Rank rank : gathered->missing) {
    if (const Departure* gone = peers_.departure(rank); gone == nullptr) {
      ranks[rank] = {environment_.reachable(rank) ? Presence::Frozen : Presence::Unreachable};
    } else if (gone->farewell) {
      ranks[rank] = {Presence::Left, gone->farewell};
    } else {
      ranks[rank] = {.presence = Presence::Vanished, .hostLost = gone->hostLost};
      result.complete = result.complete && contains(result.query.vanished, rank);
    }
  }
  const auto before = std::exchange(activities_, {});
  for (auto& [rank, entry] : ranks) {
    if (entry.presence == Presence::Answered) {
      activities_[rank] = entry.status->activity;
      entry.steady = before.contains(rank) && before.at(rank) == entry.status->activity;
    }
  }
  return result;
}

}  // namespace checked_nccl
