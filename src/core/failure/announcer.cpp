#include "core/failure/announcer.hpp"

#include "core/base/check.hpp"
#include "core/base/ranks.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

using Stage = Announcement::Stage;

bool isStall(const Announcement& announcement) { return announcement.report->kind == Kind::Stall; }
bool failsGroups(const Announcement& announcement) {
  return announcement.wholeJob || !announcement.groups.empty();
}

/// For a message that only names the report.
ReportPtr stubOf(const Report& report) {
  return std::make_shared<const Report>(
      Report{.id = report.id, .kind = report.kind, .severity = report.severity});
}

}  // namespace

ReportPtr Announcer::announce(Finding finding) {
  const bool anyMayFindIt = finding.key != 0 && finding.severity != Severity::Error;
  if (anyMayFindIt && byKey_.contains(finding.key)) {
    environment_.notify({Event::Type::Repeated, {}, byKey_.at(finding.key)});
    return nullptr;
  }
  ReportPtr report = environment_.publish(std::move(finding));
  if (report && anyMayFindIt) {
    passUp(report);
  } else if (report) {
    environment_.notify({Event::Type::Found, {}, report});
  }
  return report;
}

/// Each rank is the coordinator of those below it in a tree, so none hears one key from many.
void Announcer::passUp(const ReportPtr& report) {
  byKey_[report->key] = report;
  const Ranks known = peers_.known();
  std::optional<Rank> above =
      peers_.knows(peers_.self()) ? TreePlace(known, peers_.self()).parent : std::nullopt;
  while (above && peers_.gone(*above)) {
    above = TreePlace(known, *above).parent;
  }
  above ? send({{report}, *above, kCoordinatorSilences * kSilence})
        : environment_.notify({Event::Type::Found, {}, report});
}

void Announcer::propose(Announcement announcement, Time maxWait, Time now) {
  now_ = now;
  // A report that a rank has left with is only being passed on.
  if (failsGroups(announcement) &&
      std::ranges::none_of(peers_.departures(), [&](const auto& entry) {
        const StatusPtr& finalStatus = entry.second.finalStatus;
        return finalStatus && finalStatus->cause &&
               finalStatus->cause->id == announcement.report->id;
      })) {
    found_.insert(announcement.report->id);
  }
  Ranks& audience = announcement.audience = sorted(std::move(announcement.audience));
  std::erase_if(audience, [&](Rank rank) { return peers_.gone(rank); });
  const Ranks usable = without(audience, announcement.silent);
  const Rank coordinator = usable.empty() ? peers_.self() : usable.front();
  send({std::move(announcement), coordinator, maxWait});
}

void Announcer::send(Proposal proposal) {
  Announcement sent = proposal.announcement;
  const Rank to = proposal.coordinator;
  proposals_.emplace(sent.report->id, std::move(proposal));
  sent.report = isStall(sent) ? stubOf(*sent.report) : sent.report;
  to == peers_.self() ? coordinate(to, std::move(sent)) : peers_.send(to, sent);
}

void Announcer::impose(Announcement announcement, bool found, Time now) {
  now_ = now;
  if (found) {
    found_.insert(announcement.report->id);
  }
  coordinate(peers_.self(), std::move(announcement));
}

Announcer::Fate Announcer::fateOf(std::uint64_t id) const {
  const auto found = proposals_.find(id);
  return found != proposals_.end() ? found->second.fate : Fate::Dropped;
}

void Announcer::withdraw(std::uint64_t id) {
  stalls_.erase({peers_.self(), id});
  if (const auto entry = proposals_.extract(id);
      entry && !peers_.presentOf({entry.mapped().coordinator}).empty()) {
    peers_.send(entry.mapped().coordinator,
                Announcement{.report = stubOf(*entry.mapped().announcement.report),
                             .stage = Stage::Withdrawn});
  }
}

void Announcer::receive(Rank from, const Announcement& announcement, Time now) {
  now_ = now;
  switch (announcement.stage) {
    case Stage::Proposed:  // Finders that know of this rank's end have picked another.
      return peers_.hasLeft() && failsGroups(announcement) ? void()
                                                           : coordinate(from, announcement);
    case Stage::Accepted:
      peers_.spread(announcement, peers_.presentOf(announcement.onward));
      return apply(announcement);
    case Stage::InReserve:
      peers_.spread(announcement, peers_.presentOf(announcement.onward));
      if (Lane* lane = lanes_.find(announcement.subject.lane)) {
        lane->doom(announcement.report, now);
      }
      return;
    case Stage::Dropped:
      return void(proposals_.erase(announcement.report->id));
    case Stage::Withdrawn:
      return void(stalls_.erase({from, announcement.report->id}));
  }
}

void Announcer::coordinate(Rank from, Announcement announcement) {
  const ReportPtr report = announcement.report;
  Ranks news = announcement.about;
  for (const auto& [holder, about] : stalls_) {
    news = peers_.gone(holder.first) ? news : without(news, about);
  }
  if (!news.empty()) {
    stalls_[{from, report->id}] = std::exchange(announcement.about, {});
  } else if (!failsGroups(announcement)) {
    const Announcement dropped{.report = stubOf(*report), .stage = Stage::Dropped};
    from == peers_.self() ? receive(from, dropped, now_) : peers_.send(from, dropped);
    return report->key == 0 || byKey_.contains(report->key) ? void() : passUp(report);
  }
  accept(std::move(announcement));
}

void Announcer::accept(Announcement announcement) {
  for (const Id group : announcement.groups) {
    if (ReportPtr earlier = failureOf(group)) {
      announcement.report = std::move(earlier);
    }
  }
  announcement.stage = Stage::Accepted;
  const Ranks audience = peers_.presentOf(std::exchange(announcement.audience, {}));
  const Ranks reliable = without(audience, std::exchange(announcement.silent, {}));
  peers_.spread(announcement, reliable);
  for (const Rank rank : without(audience, reliable)) {
    peers_.send(rank, announcement);
  }
  apply(announcement);
}

void Announcer::apply(const Announcement& announcement) {
  const std::uint64_t id = announcement.report->id;
  if (failsGroups(announcement)) {
    return failGroups(announcement, found_.contains(id));
  }
  if (const auto own = proposals_.find(id);
      own != proposals_.end() && own->second.fate == Fate::Open) {
    own->second.fate = Fate::Printed;
    environment_.notify({Event::Type::Found, {}, own->second.announcement.report});
  }
  environment_.notify({Event::Type::Stalled});
}

void Announcer::failGroups(const Announcement& error, bool own) {
  if (!error.wholeJob) {  // After an internal error, polling may be what throws.
    lanes_.poll(now_);
  }
  bool fresh = error.wholeJob && !jobFailure_;
  for (const Id group : error.groups) {
    fresh = (!jobFailure_ && failedGroups_.try_emplace(group, error.report).second) || fresh;
  }
  if (fresh) {
    jobFailure_ = error.wholeJob ? error.report : nullptr;
    own_.noteActivity();
    environment_.notify({own ? Event::Type::Found : Event::Type::Reported, {}, error.report});
  }
  for (auto& [id, lane] : lanes_) {
    // A second error can stop a call that the first let finish, when its values are wrong.
    const bool subject = id == error.subject.lane && !error.subject.p2p;
    const ReportPtr report = failureOf(lane.spec().group);
    if (report && (!lane.failed() || subject || error.wholeJob)) {
      lane.fail(report, subject ? error.subject.number : 0, now_);
    }
  }
}

void Announcer::tick(Time now) {
  now_ = now;
  std::vector<Announcement> overdue;
  std::vector<Proposal> orphaned;
  for (auto entry = proposals_.begin(); entry != proposals_.end();) {
    Proposal& own = entry->second;
    own.deadline = own.deadline.value_or(now - kTick + own.maxWait);
    const bool due = own.fate == Fate::Open && now >= *own.deadline;
    const bool orphan = !due && failsGroups(own.announcement) && peers_.gone(own.coordinator);
    if (due) {
      overdue.push_back(own.announcement);
    } else if (orphan) {
      orphaned.push_back(own);
    }
    entry =
        orphan || (due && !isStall(own.announcement)) ? proposals_.erase(entry) : std::next(entry);
  }
  // By the deadline, a round could have found only the fault's consequence.
  for (Proposal& own : orphaned) {
    if (!failureOf(own.announcement.groups.back())) {
      propose(std::move(own.announcement), own.maxWait, now);
    }
  }
  for (Announcement& own : overdue) {
    if (!failsGroups(own) && !isStall(own)) {
      environment_.notify({Event::Type::Found, {}, own.report});
    } else if (isStall(own) || !failureOf(own.groups.back())) {
      RARE_BRANCH("a coordinator is silent, so the finder passes its report on");
      accept(std::move(own));
    }
  }
}

bool Announcer::pending() const {
  return std::ranges::any_of(proposals_, [](const auto& entry) {
    return !failsGroups(entry.second.announcement) && !isStall(entry.second.announcement);
  });
}

ReportPtr Announcer::failureOf(Id group) const {
  const auto found = failedGroups_.find(group);
  return found != failedGroups_.end() ? found->second : jobFailure_;
}

}  // namespace checked_nccl
