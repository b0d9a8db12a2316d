#include "core/checks/replicas/replica_checker.hpp"

#include "core/base/hash.hpp"
#include "core/base/ranks.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

using Stage = SampleQuery::Stage;

/// These bound what is kept for a member that is far behind, or sends nothing.
constexpr std::size_t kMostOpenSamples = 16;
constexpr std::size_t kMostOpenRequests = 1024;

Round roundOf(Moment moment) { return {moment.progress, moment.steps}; }
Moment momentOf(Round round) { return {round.number, round.part}; }

void mergeTallies(Content& all, const Content& more) {
  std::get<Tally>(all).merge(std::get<Tally>(more));
}

SamplePtr sampleAt(const std::deque<SamplePtr>& samples, Moment moment) {
  const auto found =
      std::ranges::find_if(samples, [&](auto& sample) { return sample->mark.moment == moment; });
  return found == samples.end() ? nullptr : *found;
}

SamplePtr excerpt(Sample sample, const SampleQuery& query) {
  if (query.stage == Stage::Details) {
    sample.settings.clear();
    std::erase_if(sample.tensors,
                  [&](auto& tensor) { return std::ranges::count(query.keys, tensor.key) == 0; });
  } else {
    for (TensorPrint& tensor : sample.tensors) {
      tensor = {tensor.key, tensor.checksum, tensor.standing};
    }
  }
  return std::make_shared<const Sample>(std::move(sample));
}

}  // namespace

ReplicaChecker::Series& ReplicaChecker::seriesOf(Id id) {
  const auto found = series_.find(id);
  return found != series_.end()
             ? found->second
             : series_
                   .emplace(
                       id,
                       Series{{peers_,
                               {Topic::Kind::Digests, spec_.id, id},
                               {.members = &spec_.members, .merge = mergeTallies, .skips = true}},
                              {peers_, {Topic::Kind::Samples, spec_.id, id}}})
                   .first->second;
}

bool ReplicaChecker::submit(Id id, SamplePtr sample, Time now) {
  constexpr std::size_t kMostMarks = 2 * kMostOpenSamples;
  if (!wanted(id)) {
    return true;
  }
  Series& series = seriesOf(id);
  const SampleMark mark = sample->mark;
  const bool fits = series.open.size() < (id == kRequests ? kMostOpenRequests : kMostOpenSamples);
  Tally own{mark.moment};
  if (fits) {
    own = {mark.moment, mark.digest, mark.digest, 1, sample->occasion != Occasion::Pass};
    series.open.push_back(std::move(sample));
    series.marks.erase(series.marks.begin(),
                       series.marks.begin() + (series.marks.size() == kMostMarks ? 1 : 0));
    series.marks.push_back(mark);
  }
  series.digests.answer(roundOf(mark.moment), own);
  decide(id, now);
  return fits;
}

void ReplicaChecker::end(Id id, Time now) {
  if (Series& series = seriesOf(id); !std::exchange(series.ended, true)) {
    series.digests.answer(roundOf(kLastMoment), Tally{kLastMoment});
  }
  decide(id, now);
}

void ReplicaChecker::endAll(Time now) {
  closing_ = true;
  for (const auto& entry : series_) {
    end(entry.first, now);
  }
}

void ReplicaChecker::close() {
  for (auto& [id, series] : series_) {
    series.digests.decide({.round = roundOf(kLastMoment)});
  }
}

bool ReplicaChecker::wanted(Id id) const {
  const auto found = series_.find(id);
  return !closing_ && (found == series_.end() || !found->second.ended);
}

bool ReplicaChecker::unsettled(std::optional<Id> id) const {
  return std::ranges::any_of(series_, [&](const auto& entry) {
    return id.value_or(entry.first) == entry.first &&
           (!entry.second.open.empty() || entry.second.queried);
  });
}

bool ReplicaChecker::disputed() const {
  return std::ranges::any_of(series_, [](auto& entry) { return entry.second.queried.has_value(); });
}

void ReplicaChecker::receive(const Answer& answer, Time now) {
  Series& series = seriesOf(answer.topic.series);
  (answer.topic.kind == Topic::Kind::Digests ? series.digests : series.samples)
      .receive(answer, now);
  closing_ ? end(answer.topic.series, now) : decide(answer.topic.series, now);
}

/// On the coordinator, goes through the tallies as far as the answers so far allow.
void ReplicaChecker::decide(Id id, Time now) {
  Series& series = seriesOf(id);
  while (!series.fatal) {
    const std::optional<Gather::Result> result =
        (series.samples.anyOpen() ? series.samples : series.digests).take(now);
    if (!result) {
      return;
    }
    if (series.query) {
      noteAnswers(id, *result, now);
      continue;
    }
    const auto tally = std::get<Tally>(series.digests.merged(result->answers));
    if (id == kGradients) {
      const SamplePtr own = sampleAt(series.open, tally.moment);
      conclude(id, tally.moment,
               own ? series.gradients.add(tally, *own, spec_.members) : std::nullopt);
    } else if (tally.binding && tally.low != tally.high) {
      series.dispute = {tally.moment};
      ask(id, Stage::Marks, spec_.members, now);
    } else {
      conclude(id, tally.moment, std::nullopt);
    }
  }
}

void ReplicaChecker::ask(Id id, Stage stage, const Ranks& ranks, Time now) {
  Series& series = seriesOf(id);
  SampleQuery query{series.dispute.moment, stage, series.dispute.differingKeys()};
  query.keys.resize(std::min(query.keys.size(), kMostDetailed));
  series.query = query;
  series.samples.ask(query, {ranks.begin(), ranks.end()}, {},
                     id == kRequests ? kForever : kInquirySilence, now);
  if (contains(ranks, peers_.self())) {
    note(series, peers_.self(), answer(id, query));
  }
}

SampleAnswer ReplicaChecker::answer(Id id, const SampleQuery& query) {
  Series& series = seriesOf(id);
  if (!series.digests.isDecided(roundOf(query.moment))) {
    series.queried = query.moment;
  }
  const SamplePtr own = sampleAt(series.open, query.moment);
  if (query.stage != Stage::Marks) {
    return {.sample = own ? excerpt(*own, query) : nullptr};
  }
  // One request has nothing to do with those before it.
  return {id != kRequests ? series.marks
          : own           ? std::vector{own->mark}
                          : std::vector<SampleMark>{}};
}

void ReplicaChecker::note(Series& series, Rank rank, const SampleAnswer& answer) {
  Dispute& dispute = series.dispute;
  if (!answer.marks.empty()) {
    dispute.marks[rank] = answer.marks;
  } else if (answer.sample && series.query) {
    (series.query->stage == Stage::Listing ? dispute.listings : dispute.details)[rank] =
        answer.sample;
  }
}

void ReplicaChecker::noteAnswers(Id id, const Gather::Result& result, Time now) {
  Series& series = seriesOf(id);
  const Dispute& dispute = series.dispute;
  for (const auto& [rank, content] : result.answers) {
    note(series, rank, std::get<SampleAnswer>(content));
  }
  const Stage stage = std::exchange(series.query, std::nullopt).value_or(SampleQuery{}).stage;
  if (id == kRequests && !result.missing.empty()) {
    series.fatal =
        true;  // A request is a call, so a rank that is lost in it gets a report of its own.
  } else if (stage == Stage::Marks) {
    ask(id, Stage::Listing, dispute.witnesses(), now);
  } else if (stage == Stage::Listing && !dispute.differingKeys().empty()) {
    ask(id, Stage::Details, dispute.witnesses(), now);
  } else {
    conclude(id, dispute.moment, diagnoseDivergence(dispute));
  }
}

/// A model gets one report, since its replicas will go on differing.
void ReplicaChecker::conclude(Id id, Moment moment, std::optional<Finding> finding) {
  const Topic topic{Topic::Kind::Digests, spec_.id, id};
  if (!finding) {
    return receive(Decision{topic, roundOf(moment)});
  }
  const bool requested = id == kRequests;
  const bool fatal =
      !requested && id != kGradients && spec_.policy.replicas == ReplicaPolicy::Error;
  finding->group = spec_.name;
  finding->severity = requested || fatal ? Severity::Error : Severity::Warning;
  if (const SamplePtr own = requested ? sampleAt(seriesOf(id).open, moment) : nullptr) {
    finding->key = hashOf(finding->kind, spec_.group, own->site->hash, finding->suspects);
  }
  finding->ofState = !requested;
  finding->seq = requested ? std::optional(moment.progress) : std::nullopt;
  finding->outcome = requested ? "No tensor was changed, and the group can still be used."
                     : fatal   ? "CHECKED_NCCL_REPLICAS=error stops the job."
                     : id == kGradients
                         ? "The job goes on."
                         : "The job goes on, and these parameters are not compared again.";
  if (fatal) {  // It stays unsettled, so that no waiting rank goes on before the verdict has come.
    seriesOf(id).fatal = true;
    failure_ = std::move(finding);
    return;
  }
  const ReportPtr report = findings_.announce(std::move(*finding));
  receive(requested ? Decision{topic, roundOf(moment), false, report}
                    : Decision{topic, roundOf(kLastMoment)});
}

void ReplicaChecker::receive(const Decision& decision) {
  const Id id = decision.topic.series;
  const Moment moment = momentOf(decision.round);
  Series& series = seriesOf(id);
  if (!series.digests.decide(decision)) {
    return;
  }
  std::erase_if(series.open, [&](auto& sample) { return sample->mark.moment <= moment; });
  series.queried = series.queried <= moment ? std::nullopt : series.queried;
  series.ended = series.ended || moment == kLastMoment;
  if (id == kRequests && moment != kLastMoment) {
    environment_.notify({Event::Type::Compared, {spec_.id, moment.progress}, decision.report});
  }
  if (decision.report && series.digests.parent()) {
    environment_.notify({Event::Type::Reported, {}, decision.report});
  }
  environment_.notify({Event::Type::Progress, {spec_.id}});
}

void ReplicaChecker::tick(Time now) {
  for (const auto& [id, series] : series_) {
    if (series.query) {
      decide(id, now);
    }
  }
}

}  // namespace checked_nccl
