#pragma once

#include "core/base/tree.hpp"
#include "core/matching/collectives.hpp"

namespace checked_nccl {

/// Gets leave for a collective that is neither agreed nor predicted to be launched all the same.
///
/// The group's first rank asks all members down a tree. Each shows its vote if it has made the
/// call, and otherwise undertakes not to predict it. If the votes fit, their ranks may launch. Any
/// other rank then needs full agreement, or leave of its own, and both show it these votes.
class Clearance {
 public:
  Clearance(Environment& environment, const LaneSpec& spec, Rank self, Collectives& collectives)
      : environment_(environment),
        spec_(spec),
        collectives_(collectives),
        place_(spec.members, self) {}

  /// For a call that this rank has made. `Event::Type::Progress` follows the decision.
  void ask(Seq seq);

  /// Whether the call may be launched; nothing while that is undecided.
  std::optional<bool> decision(Seq seq) const;

  void receive(const GiveWay& message);

  /// Drops what it knows of calls that have been agreed since.
  void tick();

 private:
  /// This rank's part in the questions about one call.
  struct Inquiry {
    bool wanted = false;   ///< By this rank's own gate.
    bool asked = false;    ///< A request has been passed up, and no decision has come since.
    bool shown = false;    ///< This rank's vote is in the latest round.
    bool recount = false;  ///< That round is the second, for an all_to_all.
    std::size_t awaited = 0;
    GiveWay answer;
    std::optional<bool> decision;
  };

  void request(Seq seq);
  void poll(const GiveWay& question);
  void gather(const GiveWay& answer);
  void decide(const GiveWay& decision);
  void passDown(const GiveWay& message);

  Environment& environment_;
  const LaneSpec& spec_;
  Collectives& collectives_;
  const TreePlace place_;
  std::map<Seq, Inquiry> inquiries_;
};

}  // namespace checked_nccl
