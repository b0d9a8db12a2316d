#include "core/failure/status_round.hpp"

#include "core/base/check.hpp"
#include "core/protocol/spread.hpp"

namespace checked_nccl {

void StatusRound::begin(Query query, std::set<Rank> scope, const std::set<Rank>& direct,
                        Time silence, Time now) {
  INVARIANT(!running());
  scope.erase(peers_.self());
  query.round = rounds_ += 2;
  std::ranges::copy_if(scope, std::back_inserter(query.vanished),
                       [&](Rank rank) { return peers_.vanished(rank); });
  round_ = Round{std::move(query), std::move(scope)};
  silence_ = silence;
  for (const Rank rank : round_->scope) {
    if (peers_.gone(rank) || unanswered_.contains(rank)) {
      continue;
    }
    if (direct.contains(rank)) {
      unanswered_.emplace(rank, now);
      environment_.send(rank, round_->query);
    } else {
      round_->relayed.push_back(rank);
    }
  }
  askThroughOthers(now);
}

/// A dead or frozen relay loses the answers of all behind it. Each try asks more ranks directly.
void StatusRound::askThroughOthers(Time now) {
  Round& round = *round_;
  std::erase_if(round.relayed, [&](Rank r) { return round.answers.contains(r) || peers_.gone(r); });
  round.width = std::max(kSpreadWidth, 2 * round.width);
  round.heard = now;
  const Ranks heads = spread(environment_, round.query, round.relayed, round.width);
  for (const Rank head : heads) {
    unanswered_.emplace(head, now);
  }
  round.relayed = without(round.relayed, heads);
}

void StatusRound::answer(Rank from, const Query& query) {
  if (!query.onward.empty()) {
    Query passed = query;
    passed.route.push_back(from);
    passed.onward.clear();
    spread(environment_, std::move(passed), peers_.presentOf(query.onward));
  }
  Reply reply{query.round, own_.answer(query), {}, query.route};
  for (const Rank rank : query.vanished) {
    if (const Departure* gone = peers_.departure(rank); gone != nullptr && gone->farewell) {
      RARE_BRANCH("a farewell is passed on");
      reply.farewells.push_back(gone->farewell);
    }
  }
  environment_.send(from, reply);
}

bool StatusRound::receive(const Reply& reply, Time now) {
  if (!reply.route.empty()) {
    Reply passed = reply;
    passed.route.pop_back();
    environment_.send(reply.route.back(), passed);
    return false;
  }
  for (const StatusPtr& farewell : reply.farewells) {
    peers_.noteGone(farewell->rank, {now, farewell});
  }
  const Rank from = reply.status->rank;
  unanswered_.erase(from);
  if (!round_ || !round_->scope.contains(from)) {
    return false;
  }
  if (reply.round == round_->query.round) {
    round_->answers[from] = reply.status;
    round_->heard = now;
  } else if (!round_->answers.contains(from)) {
    RARE_BRANCH("a rank answers an earlier round, and is asked again");
    unanswered_[from] = now;
    environment_.send(from, round_->query);
  }
  return round_->answers.size() + round_->query.vanished.size() >= round_->scope.size();
}

/// Nothing while it is too early to say.
std::optional<Snapshot::Entry> StatusRound::outcome(Rank rank, Time now) const {
  using Entry = Snapshot::Entry;
  constexpr Time kFarewellLag = std::chrono::milliseconds(100);  // Behind the news of an end.
  if (const Departure* gone = peers_.departure(rank)) {
    if (gone->farewell) {
      return Entry{Presence::Left, gone->farewell};
    }
    return now < gone->at + kFarewellLag
               ? std::nullopt
               : std::optional(Entry{.presence = Presence::Vanished, .hostLost = gone->hostLost});
  }
  if (const auto answer = round_->answers.find(rank); answer != round_->answers.end()) {
    return Entry{Presence::Answered, answer->second};
  }
  const auto asked = unanswered_.find(rank);
  if (now < (asked != unanswered_.end() ? asked->second : round_->heard) + silence_) {
    return std::nullopt;
  }
  return Entry{environment_.reachable(rank) ? Presence::Frozen : Presence::Unreachable};
}

std::optional<StatusRound::Result> StatusRound::advance(Time now) {
  constexpr Time kRelayLag = std::chrono::milliseconds(100);  // Without replies, a relay is lost.
  if (!round_) {
    return std::nullopt;
  }
  if (!round_->relayed.empty() && now >= round_->heard + kRelayLag) {
    RARE_BRANCH("ranks behind a lost relay are asked again");
    askThroughOthers(now);
  }
  Result result{.snapshot = {.self = peers_.self()}};
  for (const Rank rank : round_->scope) {
    const std::optional<Snapshot::Entry> entry = outcome(rank, now);
    if (!entry) {
      return std::nullopt;
    }
    result.snapshot.ranks[rank] = *entry;
    result.complete = result.complete && (entry->presence != Presence::Vanished ||
                                          contains(round_->query.vanished, rank));
  }
  result.query = std::move(round_->query);
  result.snapshot.ranks[peers_.self()] = {Presence::Answered, own_.answer(result.query)};
  round_.reset();
  const auto before = std::exchange(activities_, {});
  for (auto& [rank, entry] : result.snapshot.ranks) {
    if (entry.presence == Presence::Answered) {
      activities_[rank] = entry.status->activity;
      entry.steady = before.contains(rank) && before.at(rank) == entry.status->activity;
    }
  }
  return result;
}

}  // namespace checked_nccl
