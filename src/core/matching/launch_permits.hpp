#pragma once

#include "core/base/check.hpp"
#include "core/base/ranks.hpp"
#include "core/matching/collectives.hpp"
#include "core/protocol/gather.hpp"

namespace checked_nccl {

inline void mergeVotes(Content& merged, const Content& content) {
  auto& all = std::get<ShownVotes>(merged);
  const auto& more = std::get<ShownVotes>(content);
  append(all.places, more.places);
  if (all.vote && more.vote) {
    all.vote->merge(*more.vote);
  } else if (more.vote) {
    all.vote = more.vote;
  }
}

/// Gets leave for a collective that is neither agreed nor predicted to be launched all the same.
///
/// The group's first rank asks all members down a tree. Each shows its vote if it has made the
/// call, and otherwise undertakes not to predict it. If the votes fit, their ranks may launch. Any
/// other rank then needs full agreement, or leave of its own, and both show it these votes.
class LaunchPermits {
 public:
  LaunchPermits(Environment& environment, Peers& peers, const LaneSpec& spec,
                Collectives& collectives)
      : environment_(environment),
        spec_(spec),
        collectives_(collectives),
        gather_(peers, {Topic::Kind::Permit, spec.id}, {&spec.members, mergeVotes}) {}

  /// For a call that this rank has made. `Event::Type::Progress` follows the decision.
  void ask(Seq seq) {
    Inquiry& inquiry = inquiries_[seq];
    inquiry.wanted = true;
    if (!inquiry.decision) {
      request(seq);
    }
  }

  /// Whether the call may be launched; nothing while that is undecided.
  std::optional<bool> decision(Seq seq) const {
    const auto found = inquiries_.find(seq);
    return found == inquiries_.end() ? std::nullopt : found->second.decision;
  }

  /// Some member needs a permit.
  void request(Seq seq) {
    if (std::exchange(inquiries_[seq].asked, true)) {
      return;
    }
    if (const std::optional<Rank> parent = gather_.parent()) {
      environment_.send(*parent, PermitRequest{spec_.id, seq});
    } else {
      receive(Question{gather_.topic(), {++rounds_, seq}, ShownVotes{}});
    }
  }

  /// A round's `part` is the call's number.
  void receive(const Question& question) {
    const Seq seq = question.round.part;
    const auto self = static_cast<Rank>(collectives_.index());
    const Ranks& places = std::get<ShownVotes>(question.about).places;
    Inquiry& inquiry = inquiries_[seq];
    inquiry.open = true;
    inquiry.recount = !places.empty();
    inquiry.shown = collectives_.keeps(seq) && (!inquiry.recount || contains(places, self));
    ShownVotes own;
    if (inquiry.shown) {
      const Collectives::Entry& entry = collectives_.at(seq);
      own.vote = collectives_.voteAt(seq);
      own.vote->balance = balanceWith(*entry.call, collectives_.index(), places);
      if (entry.call->op == Op::AllToAll || entry.call->op == Op::AllToAllSingle) {
        own.places = {self};
      }
    }
    collectives_.predictionStop(seq);
    gather_.passDown(question);
    receive(Answer{question.topic, question.round, spec_.members[collectives_.index()], own});
  }

  void receive(const Answer& answer) {
    gather_.receive(answer);
    while (const std::optional<Gather::Result> result = gather_.take()) {
      const Seq seq = result->round.part;
      const auto all = std::get<ShownVotes>(gather_.merged(result->answers));
      const bool fits = all.vote && all.vote->approves(collectives_.policy());
      if (fits && !inquiries_[seq].recount && !all.places.empty()) {
        RARE_BRANCH("the parts of an all_to_all are compared among those who have made it");
        receive(Question{answer.topic, {++rounds_, seq}, all});
      } else {
        receive(Decision{answer.topic, result->round, fits});
      }
    }
  }

  void receive(const Decision& decision) {
    const Seq seq = decision.round.part;
    Inquiry& inquiry = inquiries_[seq];
    inquiry.asked = inquiry.open = false;
    gather_.decide(decision);
    if (inquiry.shown && !inquiry.decision) {
      inquiry.decision = decision.granted;
      environment_.notify({Event::Type::Progress, {spec_.id}});
    } else if (inquiry.wanted && !inquiry.decision && seq >= collectives_.agreed()) {
      RARE_BRANCH("a call was made after its rank had answered, so it asks again");
      request(seq);
    }
  }

  /// Drops what it knows of calls that have been agreed since.
  void tick() {
    std::erase_if(inquiries_, [&](const auto& entry) {
      return entry.first < collectives_.agreed() && !entry.second.open && !entry.second.asked;
    });
  }

 private:
  /// This rank's part in the questions about one call.
  struct Inquiry {
    bool wanted = false;   ///< By this rank's own gate.
    bool asked = false;    ///< A request has been passed up, and no decision has come since.
    bool shown = false;    ///< This rank's vote is in the latest round.
    bool recount = false;  ///< That round is the second, for an all_to_all.
    bool open = false;     ///< That round has had no decision.
    std::optional<bool> decision;
  };

  Environment& environment_;
  const LaneSpec& spec_;
  Collectives& collectives_;
  Gather gather_;
  std::uint64_t rounds_ = 0;
  std::map<Seq, Inquiry> inquiries_;
};

}  // namespace checked_nccl
