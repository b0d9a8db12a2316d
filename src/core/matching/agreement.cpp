#include "core/matching/agreement.hpp"

#include <algorithm>
#include <limits>
#include <unordered_set>
#include <utility>

#include "core/base/check.hpp"
#include "core/base/ranks.hpp"

namespace checked_nccl {
namespace {

Seq endOfBatch(Seq seq) { return (seq / Agreement::kBatch + 1) * Agreement::kBatch; }

}  // namespace

Agreement::Agreement(Environment& environment, const LaneSpec& spec, Rank self, Seq first)
    : environment_(environment),
      lane_(spec.id),
      window_(spec.policy.batchesVotes() ? Board::kWideWindow : Board::kWindow),
      written_(first),
      relayed_(first),
      decided_(first) {
  const Ranks& members = spec.members;
  const std::uint64_t ownHost = environment.hostOf(self);
  std::unordered_set<std::uint64_t> seen;
  Ranks leaders;
  for (const Rank member : members) {
    const std::uint64_t host = environment.hostOf(member);
    if (seen.insert(host).second) {
      leaders.push_back(member);
    }
    if (host == ownHost) {
      index_ = member == self ? local_.size() : index_;
      local_.push_back(member);
    }
  }
  hosts_ = leaders.size();
  flushed_ = spec.policy.batchesVotes() && hosts_ > 1 ? first : std::numeric_limits<Seq>::max();
  const auto position = std::ranges::find(members, self) - members.begin();
  if (position < std::numeric_limits<std::uint16_t>::max()) {
    mark_ = static_cast<std::uint16_t>(position + 1);
  }
  if (index_ != 0) {
    return;
  }
  const TreePlace place(leaders, self);
  parent_ = place.parent;
  for (const Rank child : place.children) {
    children_[child];
  }
  attach(environment.shareBoard(lane_, boardBytes(), Ranks(local_.begin() + 1, local_.end())));
}

void Agreement::attach(std::shared_ptr<void> memory) {
  if (!board_) {
    board_.emplace(std::move(memory), local_.size(), window_);
    flush();
  }
}

[[gnu::hot]] void Agreement::submit(const Vote& vote, bool predicted) {
  Vote own = vote;
  own.raise(Vote::Predicted, predicted);
  own.last = !predicted && board_ && othersHave(written_ + backlog_.size()) ? mark_ : 0;
  if (board_ && backlog_.empty() && written_ < decided_ + window_) [[likely]] {
    board_->submit(board_->row(index_), written_++, own);
    wakeReaders();
  } else {
    backlog_.push(own);
  }
}

void Agreement::flush() {
  const Seq before = written_;
  while (board_ && !backlog_.empty() && written_ < decided_ + window_) {
    board_->submit(board_->row(index_), written_++, backlog_.front());
    backlog_.pop_front();
  }
  if (written_ != before) {
    wakeReaders();
  }
}

/// Whoever submits last sees all the others' rows, and wakes those who read the votes.
[[gnu::hot]] void Agreement::wakeReaders() {
  for (std::size_t reader = 0; reader < (hosts_ > 1 ? 1 : local_.size()); ++reader) {
    // The rows change all the time, and so are slow to read. This seldom does.
    if (reader != index_ && board_->row(reader).wakeAt.load() != 0) [[unlikely]] {
      wakeIfDue(reader, submittedByHost());
    }
  }
}

Seq Agreement::submittedByHost() const {
  Seq end = written_;
  for (std::size_t member = 0; member < local_.size(); ++member) {
    end = std::min(end, board_->row(member).submitted.load());
  }
  return end;
}

void Agreement::wakeIfDue(std::size_t member, Seq available) {
  if (member == index_ || !board_) {
    return;
  }
  std::atomic<Seq>& wakeAt = board_->row(member).wakeAt;
  Seq wanted = wakeAt.load();
  if (wanted != 0 && wanted <= available && wakeAt.compare_exchange_strong(wanted, 0)) {
    environment_.wake(local_[member]);
  }
}

void Agreement::listen(bool promptly) {
  if (board_) {
    const Seq next = (relays() ? relayed_ : decided_) + 1;
    const Seq soon = written_ - std::min(written_, window_ / 4);
    const Seq due = !relays()             ? (promptly ? next : std::max(next, soon))
                    : mustFlush(relayed_) ? next
                                          : endOfBatch(relayed_);
    board_->row(index_).wakeAt.store(due);
  }
}

bool Agreement::othersHave(Seq seq) const {
  for (std::size_t member = 0; member < local_.size(); ++member) {
    if (member != index_ && !board_->row(member).has(seq)) {
      return false;
    }
  }
  return true;
}

std::optional<Vote> Agreement::hostVote(Seq seq) const {
  if (!board_ || seq >= written_ || !othersHave(seq)) {
    return std::nullopt;
  }
  Vote vote = board_->slot(board_->row(0), seq);
  for (std::size_t member = 1; member < local_.size(); ++member) {
    vote.merge(board_->slot(board_->row(member), seq));
  }
  return vote;
}

void Agreement::flushVotes(Seq until, Rank from) {
  if (until <= flushed_) {
    return;
  }
  flushed_ = until;
  const Flush message{lane_, until};
  if (const auto above = relays() ? parent_ : local_.front(); above && above != from) {
    environment_.send(*above, message);
  }
  for (const auto& [child, votes] : children_) {
    if (child != from && relayed_ + votes.size() < until) {
      environment_.send(child, message);
    }
  }
}

/// The end of the votes that this leader has from all below it, and that are due.
Seq Agreement::relayable() const {
  if (!board_ || (!mustFlush(relayed_) && written_ < endOfBatch(relayed_))) {
    return relayed_;
  }
  Seq end = submittedByHost();
  for (const auto& [child, votes] : children_) {
    end = std::min(end, relayed_ + votes.size());
  }
  return mustFlush(relayed_) ? end : end / kBatch * kBatch;
}

void Agreement::relay() {
  const Seq end = relayable();
  if (end <= relayed_) {
    return;
  }
  auto& merged = std::get<MergedVotes>(outgoing_);
  merged.lane = lane_;
  merged.first = relayed_;
  merged.down = !parent_;
  merged.votes.clear();
  for (; relayed_ < end; ++relayed_) {
    std::optional<Vote> vote = hostVote(relayed_);
    INVARIANT(vote.has_value());
    for (auto& [child, votes] : children_) {
      vote->last = votes.front().last != 0 ? 0 : vote->last;
      vote->merge(votes.front());
      votes.pop_front();
    }
    merged.votes.push_back(*vote);
  }
  if (parent_) {
    environment_.send(*parent_, outgoing_);
  } else {
    announce(outgoing_);
  }
}

void Agreement::announce(const Message& results) {
  if (!board_) {
    return;
  }
  const auto& merged = std::get<MergedVotes>(results);
  Seq first = merged.first;
  for (const auto& [child, votes] : children_) {
    environment_.send(child, results);
  }
  for (const Vote& result : merged.votes) {
    board_->submit(board_->results(), first++, result);
  }
  for (std::size_t member = 1; member < local_.size(); ++member) {
    wakeIfDue(member, first);
  }
}

void Agreement::receive(Rank from, const MergedVotes& merged) {
  // Votes that do not continue the sequence follow a lost message, which fails the job. Taking them
  // would pair the wrong calls.
  if (merged.down && from == parent_ && board_) {
    if (merged.first == std::max(board_->results().submitted.load(), decided_)) {
      std::get<MergedVotes>(outgoing_) = merged;
      announce(outgoing_);
    }
  } else if (const auto child = children_.find(from); !merged.down && child != children_.end()) {
    if (merged.first != relayed_ + child->second.size()) {
      return;
    }
    for (Vote vote : merged.votes) {
      // The child's last member is the last of all only if the rest were in before it.
      const std::size_t queued = child->second.size();
      const bool late = hostVote(relayed_ + queued) && std::ranges::all_of(children_, [&](auto& c) {
                          return c.first == from || c.second.size() > queued;
                        });
      vote.last = late ? vote.last : 0;
      child->second.push(vote);
    }
  }
}

std::optional<Vote> Agreement::next() {
  if (relays()) {
    relay();
  }
  std::optional<Vote> result;
  if (hosts_ == 1) {
    result = hostVote(decided_);
  } else if (board_ && board_->results().has(decided_)) {
    result = board_->slot(board_->results(), decided_);
  }
  if (result) {
    INVARIANT(decided_ < written_);
    ++decided_;
    flush();
  }
  return result;
}

std::optional<Vote> Agreement::visible(Seq seq) const {
  // Outside the window, a slot may hold another call's vote or be changing.
  if (!board_ || seq < decided_ || seq >= written_) {
    return std::nullopt;
  }
  Vote merged = board_->slot(board_->row(index_), seq);
  for (std::size_t member = 0; member < local_.size(); ++member) {
    if (member != index_ && board_->row(member).has(seq)) {
      merged.merge(board_->slot(board_->row(member), seq));
    }
  }
  return merged;
}

Ranks Agreement::onBoard(Seq seq, bool finished) const {
  Ranks ranks;
  for (std::size_t member = 0; board_ && member < local_.size(); ++member) {
    if ((board_->row(member).finished.load() > seq) == finished) {
      ranks.push_back(local_[member]);
    }
  }
  return ranks;
}

Ranks Agreement::neighbours() const {
  Ranks ranks = local_;
  ranks.erase(ranks.begin() + static_cast<long>(index_));
  if (parent_) {
    ranks.push_back(*parent_);
  }
  for (const auto& [child, votes] : children_) {
    ranks.push_back(child);
  }
  return ranks;
}

}  // namespace checked_nccl
