#pragma once

#include "core/matching/collectives.hpp"
#include "core/protocol/gather.hpp"

namespace checked_nccl {

/// Gets leave for a collective that is neither agreed nor predicted to be launched all the same.
///
/// The group's first rank asks all members down a tree. Each shows its vote if it has made the
/// call, and otherwise undertakes not to predict it. If the votes fit, their ranks may launch. Any
/// other rank then needs full agreement, or leave of its own, and both show it these votes.
class Clearance {
 public:
  Clearance(Environment& environment, Peers& peers, const LaneSpec& spec, Collectives& collectives);

  /// For a call that this rank has made. `Event::Type::Progress` follows the decision.
  void ask(Seq seq);

  /// Whether the call may be launched; nothing while that is undecided.
  std::optional<bool> decision(Seq seq) const;

  /// Some member needs a permit.
  void request(Seq seq);
  /// A round's `part` is the call's number.
  void receive(const Question& question);
  void receive(const Answer& answer);
  void receive(const Decision& decision);

  /// Drops what it knows of calls that have been agreed since.
  void tick();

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
