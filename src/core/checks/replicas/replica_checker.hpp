#pragma once

#include <deque>
#include <map>

#include "core/base/tree.hpp"
#include "core/checks/replicas/diagnose_replicas.hpp"
#include "core/protocol/environment.hpp"

namespace checked_nccl {

/// Compares the samples of one lane's members, apart from its calls. A series is the samples of one
/// model.
///
/// Digests are merged up a tree to the first member, which settles each moment. Only where they
/// differ does it ask for more: all ranks for their marks, then a few for their checksums, and then
/// those for some tensors' prints.
class ReplicaChecker {
 public:
  /// `spec` must outlive it.
  ReplicaChecker(Environment& environment, const LaneSpec& spec, Rank self, ReplicaPolicy policy);

  /// The moments of a series must rise. `Event::Type::Progress` follows when it is settled.
  void submit(Id id, SamplePtr sample, Time now);

  /// This rank takes no more samples of the series, so none of its later moments is compared.
  void end(Id id, Time now);
  void endAll(Time now);

  /// Whether samples of the series are still compared.
  bool wanted(Id id) const;

  /// Whether a sample of this rank's may yet be asked about.
  bool unsettled(std::optional<Id> id = {}) const;

  /// Whether such a sample is known to differ from another rank's.
  bool disputed() const;

  /// On the first member, a report that is to fail the group.
  ReportPtr takeFailure() { return std::exchange(failure_, nullptr); }

  void receive(Rank from, const SampleTally& message, Time now);
  void receive(const SampleQuery& query, Time now);
  void receive(const SampleReply& reply, Time now);
  void receive(const SamplesSettled& settled);
  void tick(Time now);

 private:
  struct Inquiry {
    Dispute dispute;
    SampleQuery::Stage stage = SampleQuery::Stage::Marks;
    std::size_t awaited = 0;
    Time deadline{};
  };

  struct Series {
    std::deque<SamplePtr> open;  ///< This rank's, until they are settled.
    std::vector<SampleMark> marks;
    std::map<Rank, std::deque<Tally>> inputs;  ///< From this rank and its children.
    bool ended = false;                        ///< Its last tally has been passed on.
    bool over = false;                         ///< All its moments are settled.
    std::optional<Moment> queried;
    // Only the first member uses the rest.
    std::deque<Tally> undecided;
    std::optional<Inquiry> inquiry;
    GradientRecord gradients;
  };

  void add(Id id, Rank from, const Tally& tally);
  std::optional<Tally> nextTally(Series& series) const;
  void decide(Id id, Time now);
  void ask(Id id, SampleQuery::Stage stage, Time now);
  std::optional<SampleReply> answer(const SampleQuery& query);
  void noteReply(const SampleReply& reply);
  void conclude(Id id, Moment moment, std::optional<Finding> finding);
  void sendDown(const Message& message);

  Environment& environment_;
  const LaneSpec& spec_;
  const Rank self_;
  const ReplicaPolicy policy_;
  const TreePlace tree_;
  std::map<Id, Series> series_;
  ReportPtr failure_;
  bool closing_ = false;
};

/// The series of `Occasion::Request` and of `Occasion::Gradients`. Those of models are odd.
inline constexpr Id kRequests = 2;
inline constexpr Id kGradients = 4;

}  // namespace checked_nccl
