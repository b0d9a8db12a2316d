#pragma once

#include <map>
#include <set>

#include "core/base/types.hpp"
#include "core/failure/own_status.hpp"
#include "core/protocol/peers.hpp"

namespace checked_nccl {

/// Makes what any number of ranks find into one report, which one rank prints. An error also fails
/// its groups on every member.
///
/// A finder proposes its report to a coordinator, which drops what it has had already. If that has
/// gone, it proposes again. If it is silent, the finder goes on without it, and there may then be
/// two reports.
class Announcer final : public FindingSink {
 public:
  Announcer(Environment& environment, Peers& peers, Lanes& lanes, OwnStatus& own)
      : environment_(environment), peers_(peers), lanes_(lanes), own_(own) {}

  ReportPtr announce(Finding finding) override;

  /// For an error or a stall. The coordinator is the lowest rank of the audience that is neither
  /// silent nor gone, even if it is leaving, so ranks that find a fault together pick the same.
  void propose(Announcement announcement, Time maxWait, Time now);
  /// With no coordinator, so that the groups have failed on this rank when it returns.
  void impose(Announcement announcement, bool found, Time now);

  enum class Fate : std::uint8_t { Open, Printed, Dropped };
  /// Of a notice of a stall that this rank has proposed.
  Fate fateOf(std::uint64_t id) const;
  /// That stall is over, so another about the same ranks is news.
  void withdraw(std::uint64_t id);

  void receive(Rank from, const Announcement& announcement, Time now);
  void tick(Time now);

  /// Whether this rank may yet have to print a warning or notice that it has passed on.
  bool pending() const;
  /// Null for a healthy group.
  ReportPtr failureOf(Id group) const;
  bool anyFailure() const { return jobFailure_ || !failedGroups_.empty(); }
  const ReportPtr& jobFailure() const { return jobFailure_; }

 private:
  struct Proposal {
    Announcement announcement;
    Rank coordinator = 0;
    Time maxWait{};
    std::optional<Time> deadline;  ///< From the next tick on.
    Fate fate = Fate::Open;
  };

  void send(Proposal proposal);
  void passUp(const ReportPtr& report);
  void coordinate(Rank from, Announcement announcement);
  void accept(Announcement announcement);
  void apply(const Announcement& announcement);
  void failGroups(const Announcement& announcement, bool own);

  Environment& environment_;
  Peers& peers_;
  Lanes& lanes_;
  OwnStatus& own_;
  Time now_{};
  /// By the report's id. One error can be proposed for several groups.
  std::multimap<std::uint64_t, Proposal> proposals_;
  std::map<Id, ReportPtr> failedGroups_;
  ReportPtr jobFailure_;           ///< Fails every group, also those that are made later.
  std::set<std::uint64_t> found_;  ///< Errors that this rank has found, until they come back.
  std::map<std::uint64_t, ReportPtr> byKey_;
  std::map<std::pair<Rank, std::uint64_t>, Ranks> stalls_;  ///< As coordinator: whom each is about.
};

}  // namespace checked_nccl
