#include "core/checks/replicas/replica_checker.hpp"

#include "core/base/ranks.hpp"
#include "core/base/timing.hpp"

namespace checked_nccl {
namespace {

/// Bounds what is kept for a member that sends nothing.
constexpr std::size_t kMostOpenSamples = 16;

template <typename Items>
void keepLatest(Items& items, std::size_t most) {
  if (items.size() > most) {
    items.erase(items.begin());
  }
}

template <typename Samples>
SamplePtr sampleAt(const Samples& samples, Moment moment) {
  const auto found =
      std::ranges::find_if(samples, [&](auto& sample) { return sample->mark.moment == moment; });
  return found == samples.end() ? nullptr : *found;
}

SamplePtr excerpt(Sample sample, const SampleQuery& query) {
  if (query.stage == SampleQuery::Stage::Details) {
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

ReplicaChecker::ReplicaChecker(Environment& environment, const LaneSpec& spec, Rank self,
                               ReplicaPolicy policy)
    : environment_(environment),
      spec_(spec),
      self_(self),
      policy_(policy),
      tree_(spec.members, self) {}

void ReplicaChecker::submit(Id id, SamplePtr sample, Time now) {
  constexpr std::size_t kMostMarks = 2 * kMostOpenSamples;
  if (!wanted(id)) {
    return;
  }
  Series& series = series_[id];
  const SampleMark mark = sample->mark;
  const bool binding = sample->occasion != Occasion::Pass;
  series.marks.push_back(mark);
  series.open.push_back(std::move(sample));
  keepLatest(series.marks, kMostMarks);
  keepLatest(series.open, kMostOpenSamples);
  add(id, self_, {mark.moment, mark.digest, mark.digest, 1, binding});
  decide(id, now);
}

void ReplicaChecker::end(Id id, Time now) {
  add(id, self_, {kLastMoment});
  decide(id, now);
}

void ReplicaChecker::endAll(Time now) {
  closing_ = true;
  for (const auto& entry : series_) {
    end(entry.first, now);
  }
}

bool ReplicaChecker::wanted(Id id) const {
  const auto found = series_.find(id);
  return !closing_ && (found == series_.end() || (!found->second.ended && !found->second.over));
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

void ReplicaChecker::receive(Rank from, const SampleTally& message, Time now) {
  if (contains(tree_.children, from)) {
    add(message.series, from, message.tally);
    closing_ ? end(message.series, now) : decide(message.series, now);
  }
}

void ReplicaChecker::add(Id id, Rank from, const Tally& tally) {
  Series& series = series_[id];
  if (series.ended || series.over) {
    return;
  }
  std::deque<Tally>& input = series.inputs[from];
  if (input.empty() || input.back().moment != kLastMoment) {
    input.push_back(tally);
    keepLatest(input, kMostOpenSamples);
  }
  while (const std::optional<Tally> merged = series.ended ? std::nullopt : nextTally(series)) {
    series.ended = merged->moment == kLastMoment;
    if (tree_.parent) {
      environment_.send(*tree_.parent, SampleTally{spec_.id, id, *merged});
    } else {
      series.undecided.push_back(*merged);
    }
  }
}

/// Ranks that have gone past a moment have no sample of it, and are left out of its tally.
std::optional<Tally> ReplicaChecker::nextTally(Series& series) const {
  std::size_t heard = 0;
  Moment first = kLastMoment;
  for (const auto& [rank, tallies] : series.inputs) {
    if (!tallies.empty() && tallies.front().moment == kLastMoment) {
      return tallies.front();
    }
    heard += tallies.empty() ? 0 : 1;
    first = tallies.empty() ? first : std::min(first, tallies.front().moment);
  }
  if (heard <= tree_.children.size()) {
    return std::nullopt;
  }
  Tally merged{.moment = first, .low = UINT64_MAX};
  for (auto& [rank, tallies] : series.inputs) {
    if (tallies.front().moment == first) {
      merged.merge(tallies.front());
      tallies.pop_front();
    }
  }
  return merged;
}

/// On the first member, goes through the tallies as far as the replies so far allow.
void ReplicaChecker::decide(Id id, Time now) {
  using Stage = SampleQuery::Stage;
  Series& series = series_[id];
  while (!series.over) {
    if (std::optional<Inquiry>& inquiry = series.inquiry) {
      if (inquiry->awaited != 0 && now < inquiry->deadline) {
        return;
      }
      const Dispute& dispute = inquiry->dispute;
      if (inquiry->stage == Stage::Marks) {
        ask(id, Stage::Listing, now);
      } else if (inquiry->stage == Stage::Listing && !dispute.differingKeys().empty()) {
        ask(id, Stage::Details, now);
      } else {
        conclude(id, dispute.moment, diagnoseDivergence(dispute));
      }
      continue;
    }
    if (series.undecided.empty()) {
      return;
    }
    const Tally tally = series.undecided.front();
    series.undecided.pop_front();
    if (id == kGradients) {
      const SamplePtr own = sampleAt(series.open, tally.moment);
      conclude(id, tally.moment,
               own ? series.gradients.add(tally, *own, spec_.members) : std::nullopt);
    } else if (tally.binding && tally.low != tally.high) {
      series.inquiry = Inquiry{.dispute = {.moment = tally.moment}};
      ask(id, Stage::Marks, now);
    } else {
      conclude(id, tally.moment, std::nullopt);
    }
  }
}

void ReplicaChecker::ask(Id id, SampleQuery::Stage stage, Time now) {
  std::optional<Inquiry>& inquiry = series_[id].inquiry;
  if (!inquiry) {
    return;
  }
  SampleQuery query{spec_.id, id, inquiry->dispute.moment, stage};
  if (stage != SampleQuery::Stage::Marks) {
    query.asked = inquiry->dispute.witnesses();
    query.keys = inquiry->dispute.differingKeys();
    query.keys.resize(std::min(query.keys.size(), kMostDetailed));
  }
  inquiry->stage = stage;
  inquiry->awaited = stage == SampleQuery::Stage::Marks ? spec_.members.size() : query.asked.size();
  // A request is a call, so a rank that fails to answer gets a report of its own.
  inquiry->deadline = now + (id == kRequests ? kForever : kInquirySilence);
  if (const std::optional<SampleReply> own = answer(query)) {
    noteReply(*own);
  }
}

/// Passes the query on, and returns this rank's reply if it is asked.
std::optional<SampleReply> ReplicaChecker::answer(const SampleQuery& query) {
  sendDown(query);
  Series& series = series_[query.series];
  series.queried = query.moment;
  SampleReply reply{spec_.id, query.series, query.moment, query.stage, self_};
  if (query.stage == SampleQuery::Stage::Marks) {
    // One request has nothing to do with those before it.
    std::ranges::copy_if(series.marks, std::back_inserter(reply.marks),
                         [&](const SampleMark& mark) {
                           return query.series != kRequests || mark.moment == query.moment;
                         });
  } else if (!contains(query.asked, self_)) {
    return std::nullopt;
  } else if (const SamplePtr own = sampleAt(series.open, query.moment)) {
    reply.sample = excerpt(*own, query);
  }
  return reply;
}

void ReplicaChecker::receive(const SampleQuery& query, Time now) {
  if (const std::optional<SampleReply> own = answer(query)) {
    receive(*own, now);
  }
}

void ReplicaChecker::receive(const SampleReply& reply, Time now) {
  if (tree_.parent) {
    environment_.send(*tree_.parent, reply);
  } else {
    noteReply(reply);
    decide(reply.series, now);
  }
}

void ReplicaChecker::noteReply(const SampleReply& reply) {
  std::optional<Inquiry>& inquiry = series_[reply.series].inquiry;
  if (!inquiry || inquiry->dispute.moment != reply.moment || inquiry->stage != reply.stage) {
    return;
  }
  --inquiry->awaited;
  Dispute& dispute = inquiry->dispute;
  if (reply.stage == SampleQuery::Stage::Marks) {
    dispute.marks[reply.rank] = reply.marks;
  } else if (reply.sample) {
    (reply.stage == SampleQuery::Stage::Listing ? dispute.listings : dispute.details)[reply.rank] =
        reply.sample;
  }
}

/// A model gets one report, since its replicas will go on differing.
void ReplicaChecker::conclude(Id id, Moment moment, std::optional<Finding> finding) {
  series_[id].inquiry.reset();
  if (!finding) {
    return receive(SamplesSettled{spec_.id, id, moment});
  }
  const bool requested = id == kRequests;
  const bool fatal = !requested && id != kGradients && policy_ == ReplicaPolicy::Error;
  finding->group = spec_.name;
  finding->warning = !requested && !fatal;
  finding->ofState = !requested;
  finding->seq = requested ? std::optional(moment.progress) : std::nullopt;
  finding->outcome = requested ? "No tensor was changed, and the group can still be used."
                     : fatal   ? "CHECKED_NCCL_REPLICAS=error stops the job."
                     : id == kGradients
                         ? "The job goes on."
                         : "The job goes on, and these parameters are not compared again.";
  ReportPtr report = environment_.publish(std::move(*finding));
  if (fatal) {  // It stays unsettled, so that no waiting rank goes on before the verdict has come.
    series_[id].over = true;
    failure_ = std::move(report);
    return;
  }
  if (report) {
    environment_.notify({Event::Type::Authored, {}, report});
  }
  receive(requested ? SamplesSettled{spec_.id, id, moment, report}
                    : SamplesSettled{spec_.id, id, kLastMoment});
}

void ReplicaChecker::receive(const SamplesSettled& settled) {
  sendDown(settled);
  Series& series = series_[settled.series];
  std::erase_if(series.open, [&](auto& sample) { return sample->mark.moment <= settled.moment; });
  series.queried = series.queried <= settled.moment ? std::nullopt : series.queried;
  if (settled.moment == kLastMoment) {
    series = {.over = true};
  } else if (settled.series == kRequests) {
    environment_.notify(
        {Event::Type::Compared, {spec_.id, settled.moment.progress}, settled.report});
  }
  if (settled.report && tree_.parent) {
    environment_.notify({Event::Type::Reported, {}, settled.report});
  }
  environment_.notify({Event::Type::Progress, {spec_.id}});
}

void ReplicaChecker::tick(Time now) {
  for (const auto& [id, series] : series_) {
    if (series.inquiry) {
      decide(id, now);
    }
  }
}

void ReplicaChecker::sendDown(const Message& message) {
  for (const Rank child : tree_.children) {
    environment_.send(child, message);
  }
}

}  // namespace checked_nccl
