#include "core/inquiry.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/node.hpp"
#include "core/spread.hpp"
#include "core/text.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kFirstRound = 100ms;
constexpr Time kFirstGpuRound = 2s;  ///< A GPU is often this far behind its host, or seems to be.
constexpr Time kShortestPause = 50ms;
constexpr Time kLongestPause = 400ms;
constexpr Time kPausePerRank = 50us;  ///< Keeps the asker's load flat in a large group.
constexpr Time kSilence = 500ms;      ///< A rank that takes longer to answer counts as silent.
constexpr Time kRelayLag = 100ms;     ///< With no answers for this long, a relay is taken as lost.
constexpr Time kFarewellLag = 100ms;  ///< A farewell can trail the news that its sender is gone.
constexpr Time kSampleLead = 1s;      ///< Stacks are asked for this long before they are needed.
constexpr Time kBrokenHold = 1s;      ///< The longest that an inner error waits for its cause.

/// The first members of a group ask at once. The others stand by, in case those are the problem.
constexpr std::size_t kEagerMembers = 8;
constexpr Time kStandBy = 300ms;

Time standBy(std::size_t index) {
  return kStandBy * static_cast<int>(std::bit_width(index / kEagerMembers));
}

Ranks neededRanks(const LaneSpec& lane, const Need& need) {
  return need.ticket.transfer && need.peer != kAnyRank ? Ranks{need.peer} : lane.members;
}

std::string needName(const LaneSpec& lane, const Need& need) {
  return callName(lane.name,
                  need.ticket.transfer ? std::nullopt : std::optional(need.ticket.number));
}

/// A report that another member has already accepted for this lane.
std::optional<Diagnosis> existingReport(const Evidence& evidence) {
  // A running call may be one that the report lets finish.
  if (evidence.need.matched && !evidence.need.broken) {
    return std::nullopt;
  }
  for (const Rank member : evidence.lane.members) {
    const LaneStatus* lane = evidence.census.lane(member, evidence.lane.id);
    if (lane != nullptr && lane->failure) {
      return Diagnosis{.known = lane->failure};
    }
  }
  return std::nullopt;
}

std::optional<Diagnosis> diagnoseFault(const Evidence& evidence) {
  const Need& need = evidence.need;
  std::optional<Diagnosis> found = existingReport(evidence);
  if (!found && !need.ticket.transfer) {
    if (need.matched) {
      found = diagnoseRejection(evidence);
    } else {
      found = evidence.seq() == 0 ? diagnoseCreation(evidence) : diagnoseMismatch(evidence);
    }
  }
  return found ? found : diagnoseDeparture(evidence);
}

/// Whether every rank that answered has also said where its threads are.
bool sampled(const Census& census) {
  return std::ranges::all_of(census.ranks, [](const auto& entry) {
    return entry.second.presence != Presence::Answered || entry.second.status->sample;
  });
}

std::string outcomeOf(const Evidence& evidence, const Finding& finding) {
  if (finding.warning) {
    return "The call ran, and the job goes on.";
  }
  if (evidence.need.call->op == Op::NewGroup) {
    return "The group was not made.";
  }
  if (std::ranges::any_of(finding.rows,
                          [](auto& row) { return row.call && row.call->op == Op::Unreduced; })) {
    return "The gradients of this step have not been averaged over the ranks.";
  }
  const bool launched = evidence.need.matched || std::ranges::any_of(finding.rows, [](auto& row) {
                          return row.call && row.call->mayRunAhead;
                        });
  return launched ? "The operation may have started, so do not trust its tensors."
                  : "Nothing was sent, and your tensors are unchanged.";
}

}  // namespace

void Inquiry::tick(Time now) {
  std::vector<Need> needs = node_.needs();
  closeCases(needs, now);
  advance(now);
  std::erase_if(needs, [&](const Need& need) { return !due(need, now); });
  if (needs.empty()) {
    implicated_.clear();
  } else if (!round_ && now >= nextRound_) {
    begin(needs, now);
  }
}

void Inquiry::closeCases(const std::vector<Need>& needs, Time now) {
  std::set<Ticket> open;
  for (const Need& need : needs) {
    open.insert(need.ticket);
  }
  std::erase_if(cases_, [&](const auto& entry) {
    const auto& [ticket, record] = entry;
    if (open.contains(ticket)) {
      return false;
    }
    const Lane* lane = node_.find(ticket.lane);
    if ((record.stallNoticed || record.lossNoticed) && (lane == nullptr || !lane->failure())) {
      environment_.notice(printable(cat("checked_nccl: notice withdrawn: ", record.name,
                                        " went ahead after ", seconds(now - record.since))));
    }
    return true;
  });
}

bool Inquiry::due(const Need& need, Time now) {
  const Lane* lane = node_.find(need.ticket.lane);
  if (lane == nullptr) {
    return false;
  }
  const Time waited = now - need.since;
  const bool urgent = need.halted || need.broken || need.warning || waited >= need.timeout;
  const Time delay = need.ticket.transfer || need.broken ? Time{} : standBy(lane->index());
  const bool onGpu = need.matched && need.call->queued && !node_.anyDeparture();
  if (waited < delay + (urgent ? Time{} : onGpu ? kFirstGpuRound : kFirstRound)) {
    return false;
  }
  const auto [found, fresh] = cases_.try_emplace(need.ticket);
  Case& record = found->second;
  if (fresh || (urgent && !record.urgent)) {
    hurry();
  }
  record.urgent = urgent;
  const bool deferred = now < record.deferredUntil && !need.broken && waited < need.timeout + delay;
  return !record.concluded && !deferred;
}

void Inquiry::noteQuery(Rank from, const Query& query, Time now) {
  for (const Ticket& ticket : query.about) {
    const Lane* lane = node_.find(ticket.lane);
    if (lane == nullptr || ticket.transfer) {
      continue;
    }
    const Ranks& members = lane->spec().members;
    const Time own = standBy(lane->index());
    const auto asker = static_cast<std::size_t>(std::ranges::find(members, from) - members.begin());
    if (own > Time{} && std::pair(standBy(asker), from) < std::pair(own, node_.self())) {
      const auto size = static_cast<long>(members.size());
      cases_[ticket].deferredUntil = now + kLongestPause + kSilence + kPausePerRank * size + own;
    }
  }
}

void Inquiry::begin(const std::vector<Need>& needs, Time now) {
  Round round{.query = {.round = ++rounds_}, .scope = implicated_};
  std::set<Rank> direct;
  Query& query = round.query;
  Time pause = kLongestPause;
  for (const Need& need : needs) {
    const LaneSpec& lane = node_.find(need.ticket.lane)->spec();
    const Case& record = cases_[need.ticket];
    const Time waited = now - need.since;
    const bool creating = need.call->op == Op::NewGroup;
    const Ranks ranks = creating && need.halted ? node_.acquaintances() : neededRanks(lane, need);
    round.scope.insert(ranks.begin(), ranks.end());
    if (need.ticket.transfer) {  // Their answers must follow their offers, on the same connection.
      direct.insert(ranks.begin(), ranks.end());
    }
    query.about.push_back(need.ticket);
    query.creation = creating ? lane.creation : query.creation;
    const bool ending = waited + kSampleLead >= need.timeout;
    const bool stalling = !record.stallNoticed && waited + kSampleLead >= node_.options().stall;
    query.threads = query.threads || ending || stalling || record.wantsThreads;
    query.history =
        query.history || ending || record.urgent || record.evidenceSince || record.wantsThreads;
    pause = std::min({pause, waited / 2, need.timeout - waited});
  }
  round.scope.erase(node_.self());
  nextRound_ =
      now + std::max(pause, kShortestPause) + kPausePerRank * static_cast<long>(round.scope.size());
  for (const Rank rank : round.scope) {
    if (const Departure* gone = node_.departure(rank); gone != nullptr && !gone->farewell) {
      query.vanished.push_back(rank);
    }
  }
  for (const Rank rank : round.scope) {
    if (node_.departure(rank) != nullptr || unanswered_.contains(rank)) {
      continue;
    }
    if (direct.contains(rank)) {
      unanswered_.emplace(rank, now);
      environment_.send(rank, query);
    } else {
      round.relayed.push_back(rank);
    }
  }
  round_ = std::move(round);
  askThroughOthers(now);
  advance(now);
}

/// A dead or frozen relay loses the answers of all behind it. Each try asks more ranks directly.
void Inquiry::askThroughOthers(Time now) {
  Round& round = *round_;
  std::erase_if(round.relayed, [&](Rank rank) {
    return round.answers.contains(rank) || node_.departure(rank) != nullptr;
  });
  round.width = std::max(kSpreadWidth, 2 * round.width);
  round.heard = now;
  const Ranks heads = spread(environment_, round.query, round.relayed, round.width);
  for (const Rank head : heads) {
    unanswered_.emplace(head, now);
  }
  round.relayed = without(round.relayed, heads);
}

void Inquiry::receive(Rank from, const Reply& reply, Time now) {
  unanswered_.erase(from);
  if (!round_ || !round_->scope.contains(from)) {
    return;
  }
  if (reply.round == round_->query.round) {
    round_->answers[from] = reply.status;
    round_->heard = now;
    if (round_->answers.size() + round_->query.vanished.size() >= round_->scope.size()) {
      advance(now);
    }
  } else if (!round_->answers.contains(from)) {  // It has woken up, and has missed this round.
    unanswered_[from] = now;
    environment_.send(from, round_->query);
  }
}

std::optional<Census> Inquiry::census(const Round& round, Time now) const {
  Census census{.self = node_.self()};
  for (const Rank rank : round.scope) {
    const Departure* gone = node_.departure(rank);
    const auto answer = round.answers.find(rank);
    const auto asked = unanswered_.find(rank);
    if (gone != nullptr && gone->farewell) {
      census.ranks[rank] = {Presence::Left, gone->farewell};
    } else if (gone != nullptr) {
      if (now < gone->at + kFarewellLag) {
        return std::nullopt;
      }
      census.ranks[rank] = {Presence::Vanished};
    } else if (answer != round.answers.end()) {
      census.ranks[rank] = {Presence::Answered, answer->second};
    } else if (now < (asked != unanswered_.end() ? asked->second : round.heard) + kSilence) {
      return std::nullopt;
    } else {
      census.ranks[rank] = {environment_.reachable(rank) ? Presence::Frozen
                                                         : Presence::Unreachable};
    }
  }
  census.ranks[node_.self()] = {Presence::Answered, node_.status(round.query)};
  return census;
}

void Inquiry::advance(Time now) {
  if (!round_) {
    return;
  }
  if (!round_->relayed.empty() && now >= round_->heard + kRelayLag) {
    askThroughOthers(now);
  }
  std::optional<Census> found = census(*round_, now);
  if (!found) {
    return;
  }
  const Query query = std::move(round_->query);
  round_.reset();

  std::map<Rank, std::uint64_t> activities;
  bool complete = true;
  for (auto& [rank, entry] : found->ranks) {
    // Another rank may hold the farewell of one that was found gone during this round.
    complete = complete && (entry.presence != Presence::Vanished || contains(query.vanished, rank));
    if (entry.presence != Presence::Answered) {
      continue;
    }
    const auto before = activities_.find(rank);
    entry.steady = before != activities_.end() && before->second == entry.status->activity;
    activities[rank] = entry.status->activity;
  }
  noteLanes(*found);
  activities_ = std::move(activities);
  if (!complete) {
    hurry();
    return;
  }
  for (const Need& need : node_.needs()) {
    const Lane* lane = node_.find(need.ticket.lane);
    if (std::ranges::count(query.about, need.ticket) != 0 && (need.warning || !lane->failure())) {
      weigh({*found, lane->spec(), need, node_.options().sites}, query, now);
    }
  }
}

void Inquiry::noteLanes(Census& census) {
  const auto note = [&](const Status& status, const Wait& wait) {
    const Id id = wait.ticket.lane;
    const Lane* own = node_.find(id);
    const LaneStatus* theirs = status.lane(id);
    if (census.lanes.contains(id) || (own == nullptr && theirs == nullptr)) {
      return;
    }
    census.lanes[id] = own != nullptr ? &own->spec().members : &theirs->members;
    for (const Rank member : census.members(id)) {
      if (!census.ranks.contains(member) && node_.acquainted(member)) {
        implicated_.insert(member);
      }
    }
  };
  for (const auto& [rank, entry] : census.ranks) {
    if (entry.presence == Presence::Answered) {
      for (const Wait& wait : entry.status->waits) {
        note(*entry.status, wait);
      }
      if (!entry.status->queue.empty()) {
        note(*entry.status, entry.status->queue.front());
      }
    }
  }
  for (const Need& need : node_.needs()) {
    census.lanes[need.ticket.lane] = &node_.find(need.ticket.lane)->spec().members;
  }
}

void Inquiry::weigh(const Evidence& evidence, const Query& query, Time now) {
  const Need& need = evidence.need;
  Case& record = cases_[need.ticket];
  record.name = needName(evidence.lane, need);
  record.since = need.since;
  if (need.warning) {
    if (!query.history) {
      return;
    }
    if (auto diagnosis = diagnoseSites(evidence, true)) {
      conclude(evidence, std::move(*diagnosis), now);
    }
    node_.find(need.ticket.lane)->dropWarning(need.ticket.number);
  } else if (auto diagnosis = diagnoseFault(evidence)) {
    weighFault(evidence, std::move(*diagnosis), query, now);
  } else {
    record.evidenceSince.reset();
    weighWait(evidence, query, now);
  }
}

void Inquiry::weighFault(const Evidence& evidence, Diagnosis diagnosis, const Query& query,
                         Time now) {
  Case& record = cases_[evidence.need.ticket];
  const Time since = record.evidenceSince.value_or(now);
  record.evidenceSince = since;
  if (evidence.need.droppable) {
    node_.release(evidence.need.ticket, now);
  } else if (diagnosis.known || (query.history && now >= since + diagnosis.patience)) {
    conclude(evidence, std::move(diagnosis), now);
  } else {
    nextRound_ = std::min(nextRound_, now + diagnosis.patience / 8);
    // NCCL may notice the loss too, and torch then ends the process before the report is due.
    if (evidence.need.call->queued && evidence.need.matched &&
        diagnosis.finding.kind == Kind::RankLost && !std::exchange(record.lossNoticed, true)) {
      environment_.notice(renderNotice(
          diagnosis.finding,
          cat("notice: ", diagnosis.finding.summary, " while ", record.name, " was on the GPU")));
    }
  }
}

void Inquiry::weighWait(const Evidence& evidence, const Query& query, Time now) {
  const Need& need = evidence.need;
  const Time waited = now - need.since;
  const bool expired = waited >= need.timeout;
  Case& record = cases_[need.ticket];
  if (need.broken && !expired) {
    const Time since = record.brokenSince.value_or(now);
    record.brokenSince = since;
    const bool allHeard = std::ranges::all_of(neededRanks(evidence.lane, need), [&](Rank rank) {
      return evidence.census.status(rank) != nullptr;
    });
    if (allHeard || now >= since + kBrokenHold) {
      node_.release(need.ticket, now);
    }
    return;
  }

  // Waiting to deliver a message that nobody has asked for must not become a fault itself.
  if (need.droppable && !need.matched) {
    if (expired || waitsForAsker(evidence.census, need.peer)) {
      node_.release(need.ticket, now);
    }
    return;
  }

  const auto ready = [&](Time deadline) {
    return query.threads && waited >= deadline &&
           (sampled(evidence.census) || waited >= deadline + kSampleLead);
  };
  const bool timedOut = query.history && ready(need.timeout);
  std::optional<Cycle> cycle = diagnoseCycle(evidence);
  if (!cycle) {
    cycle = diagnoseQueues(evidence);
    // Until a stall, one that is not proven is most likely a host that has other work to do first.
    if (cycle && cycle->proof == Proof::Gpu && !expired && waited < node_.options().stall) {
      cycle.reset();
    }
  }
  if (!cycle) {
    record.cycleSince.reset();
    record.wantsThreads = false;
    if (timedOut) {
      Diagnosis late = diagnoseLateness(evidence, need.timeout);
      // A running operation that nobody holds up may just be long. Gloo is the judge of that, but
      // NCCL's watchdog would end the process with no word of where the call is from.
      if (!need.matched || need.broken || need.call->queued || !late.finding.suspects.empty()) {
        conclude(evidence, std::move(late), now);
      }
    } else if (!record.stallNoticed && !expired && ready(node_.options().stall)) {
      record.stallNoticed = true;
      Finding finding = diagnoseLateness(evidence, waited).finding;
      finding.helps.clear();
      finding.outcome =
          cat("Still waiting; this becomes an error after ", seconds(need.timeout), ".");
      environment_.notice(
          renderNotice(finding, cat("notice: stall at ", record.name, ": ", finding.summary)));
    }
    return;
  }
  weighCycle(evidence, std::move(*cycle), timedOut, now);
}

void Inquiry::weighCycle(const Evidence& evidence, Cycle cycle, bool timedOut, Time now) {
  const Need& need = evidence.need;
  const Time waited = now - need.since;
  Case& record = cases_[need.ticket];
  const Time since = record.cycleSince.value_or(now);
  record.cycleSince = since;
  record.wantsThreads = true;
  Finding& finding = cycle.diagnosis.finding;
  const bool patient = cycle.proof == Proof::IdleThreads;
  const bool gpu = cycle.proof == Proof::Gpu;
  if (cycle.proof == Proof::Certain || timedOut || (patient && waited >= node_.options().stall)) {
    if (cycle.proof != Proof::Certain) {
      finding.notes.push_back(cat(gpu ? "nothing" : "these ranks have other threads, but none",
                                  " broke the cycle in ", seconds(waited)));
    }
    conclude(evidence, std::move(cycle.diagnosis), now);
  } else if (!record.cycleNoticed && (gpu || sampled(evidence.census)) &&
             now >= since + kSampleLead) {
    record.cycleNoticed = record.stallNoticed = true;
    finding.outcome =
        cat(gpu ? "These ranks" : "Other threads of these ranks",
            " may still break the cycle, so this becomes an error only after ",
            seconds(std::min(need.timeout, patient ? node_.options().stall : kForever)), ".");
    environment_.notice(renderNotice(finding, "notice: possible deadlock: " + finding.summary));
  }
}

void Inquiry::conclude(const Evidence& evidence, Diagnosis diagnosis, Time now) {
  cases_[evidence.need.ticket].concluded = true;
  ReportPtr report = diagnosis.known;
  if (!report) {
    Finding& finding = diagnosis.finding;
    addHistory(evidence, finding);
    addTraining(evidence, finding);
    if (evidence.need.call->op != Op::NewGroup &&
        evidence.lane.members.size() < node_.acquaintances().size()) {
      finding.notes.push_back(cat("group \"", finding.group, "\" is ",
                                  rankList(evidence.lane.members), "; all ranks here are global"));
    }
    finding.outcome = outcomeOf(evidence, finding);
    report = render(finding, environment_.random());
    if (finding.warning) {
      environment_.publish(report, true);
      return;
    }
  }
  const Census& census = evidence.census;
  Verdict verdict{report, std::move(diagnosis.groups), evidence.need.ticket, evidence.lane.members};
  verdict.groups.push_back(evidence.lane.group);
  verdict.audience.insert(verdict.audience.end(), diagnosis.audience.begin(),
                          diagnosis.audience.end());
  verdict.audience = sorted(std::move(verdict.audience));
  std::erase_if(verdict.audience, [&](Rank rank) { return node_.departure(rank) != nullptr; });
  std::ranges::copy_if(verdict.audience, std::back_inserter(verdict.silent), [&](Rank rank) {
    return census.presence(rank) == Presence::Frozen ||
           census.presence(rank) == Presence::Unreachable;
  });
  // Ranks that conclude at the same time pick the same arbiter, and so end with the same report.
  const auto arbiter = std::ranges::find_if(verdict.audience, [&](Rank rank) {
    return census.presence(rank) == Presence::Answered && !census.departed(rank, evidence.lane.id);
  });
  const Rank chosen = arbiter == verdict.audience.end() ? node_.self() : *arbiter;
  node_.propose(std::move(verdict), chosen, now);
}

}  // namespace checked_nccl
