#include "core/census.hpp"

#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>

#include "core/text.hpp"

namespace checked_nccl {
namespace {

bool sameStack(const Stack& a, const Stack& b) {
  return std::ranges::equal(a, b, [](const Frame& x, const Frame& y) {
    return x.line == y.line && baseName(x.file) == baseName(y.file);
  });
}

bool sameRow(const Row& a, const Row& b) {
  if (a.state != b.state || (a.call == nullptr) != (b.call == nullptr)) {
    return false;
  }
  if (!a.call) {
    return sameStack(a.stack, b.stack);
  }
  const Call& x = *a.call;
  const Call& y = *b.call;
  return x.site->hash == y.site->hash && x.op == y.op && x.device == y.device &&
         x.tensors == y.tensors && x.whole == y.whole && x.sends == y.sends && x.recvs == y.recvs &&
         x.tag == y.tag && x.child == y.child && x.factor == y.factor &&
         x.unchecked == y.unchecked && x.invalid == y.invalid && x.label == y.label &&
         x.purpose.text == y.purpose.text && difference(x, y) == Field::None;
}

/// The thread whose whereabouts explain a rank's lateness.
const ThreadState* leadThread(const ThreadSample& sample) {
  const auto best = std::ranges::max_element(
      sample.threads, {}, [](auto& thread) { return std::pair(thread.madeCalls, thread.main); });
  return best == sample.threads.end() ? nullptr : &*best;
}

Row livingRow(const Status& status) {
  if (!status.waits.empty()) {
    const Wait& wait = status.waits.front();
    const LaneStatus* lane = status.lane(wait.ticket.lane);
    return {.state = cat("waits in ", info(wait.call->op).name,
                         lane != nullptr ? cat(" of group \"", lane->name, "\"") : ""),
            .stack = wait.call->site->stack};
  }
  const ThreadState* thread = status.sample ? leadThread(*status.sample) : nullptr;
  if (thread == nullptr || thread->stack.empty()) {
    return {.state = "has not reached this call"};
  }
  return {.state = status.sample->holdsGil ? "is busy, and holds the GIL, at" : "is busy at",
          .stack = thread->stack};
}

Row absenceRow(const Census& census, Rank rank, Id laneId) {
  switch (census.presence(rank)) {
    case Presence::Vanished:
      return {.state = "ended without a word (killed, crashed or os._exit)"};
    case Presence::Frozen:
      return {.state = "is frozen: its host is up, but its process does not answer"};
    case Presence::Unreachable:
      return {.state = "is unreachable: its host does not answer"};
    case Presence::Unasked:
      return {.state = "is in a state that is not known"};
    case Presence::Answered:
    case Presence::Left:
      break;
  }
  const Status& status = *census.status(rank);
  if (!census.departed(rank, laneId)) {
    return livingRow(status);
  }
  if (status.raised) {
    return {.state = "raised " + status.raised->text, .stack = status.raised->stack};
  }
  const LaneStatus* lane = status.lane(laneId);
  if (lane != nullptr && !lane->closedAt.empty()) {
    return {.state = "called destroy_process_group", .stack = lane->closedAt};
  }
  return {.state = status.exiting ? "exited" : "destroyed the group"};
}

}  // namespace

const Ranks& Census::members(Id lane) const {
  static const Ranks kNone;
  const auto found = lanes.find(lane);
  return found == lanes.end() ? kNone : *found->second;
}

Presence Census::presence(Rank rank) const {
  const auto found = ranks.find(rank);
  return found == ranks.end() ? Presence::Unasked : found->second.presence;
}

const Status* Census::status(Rank rank) const {
  const auto found = ranks.find(rank);
  return found == ranks.end() ? nullptr : found->second.status.get();
}

const LaneStatus* Census::lane(Rank rank, Id lane) const {
  const Status* found = status(rank);
  return found != nullptr ? found->lane(lane) : nullptr;
}

CallPtr Census::call(Rank rank, Id laneId, Seq seq) const {
  const LaneStatus* found = lane(rank, laneId);
  return found != nullptr ? found->call(seq) : nullptr;
}

bool Census::departed(Rank rank, Id laneId) const {
  if (presence(rank) == Presence::Left || presence(rank) == Presence::Vanished) {
    return true;
  }
  const Status* found = status(rank);
  const LaneStatus* own = lane(rank, laneId);
  return found != nullptr && (found->exiting || (own != nullptr && own->closing) ||
                              std::ranges::count(found->forgotten, laneId) != 0);
}

std::vector<Row> Census::rows(const Ranks& members, Id laneId, Seq seq) const {
  std::vector<Row> rows;
  for (const Rank member : sorted(members)) {
    if (CallPtr made = call(member, laneId, seq)) {
      addRow(rows, {.ranks = {member}, .call = std::move(made)});
    }
  }
  return rows;
}

std::vector<Row> Census::absences(const Ranks& absent, Id laneId) const {
  std::vector<Row> rows;
  for (const Rank rank : sorted(absent)) {
    Row row = absenceRow(*this, rank, laneId);
    row.ranks = {rank};
    addRow(rows, std::move(row));
  }
  return rows;
}

void addRow(std::vector<Row>& rows, Row row) {
  const auto same = std::ranges::find_if(rows, [&](const Row& old) { return sameRow(old, row); });
  if (same == rows.end()) {
    rows.push_back(std::move(row));
  } else {
    same->ranks.insert(same->ranks.end(), row.ranks.begin(), row.ranks.end());
  }
}

bool contains(const Ranks& ranks, Rank rank) {
  return std::ranges::find(ranks, rank) != ranks.end();
}

Ranks sorted(Ranks ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

Ranks without(const Ranks& ranks, const Ranks& removed) {
  const std::unordered_set<Rank> gone(removed.begin(), removed.end());
  Ranks rest;
  std::ranges::copy_if(ranks, std::back_inserter(rest), [&](Rank r) { return !gone.contains(r); });
  return rest;
}

Ranks minority(const std::vector<Ranks>& classes) {
  const auto largest = std::ranges::max_element(classes, {}, &Ranks::size);
  Ranks rest;
  for (auto other = classes.begin(); other != classes.end(); ++other) {
    if (other == largest) {
      continue;
    }
    if (other->size() == largest->size()) {
      return {};
    }
    rest.insert(rest.end(), other->begin(), other->end());
  }
  return sorted(std::move(rest));
}

Finding Evidence::finding(Kind kind) const {
  Finding finding{.kind = kind, .group = lane.name};
  if (!need.ticket.transfer) {
    finding.seq = seq();
  }
  return finding;
}

}  // namespace checked_nccl
