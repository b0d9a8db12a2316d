#include <map>
#include <numeric>

#include "core/base/ranks.hpp"
#include "core/diagnosis/diagnosis.hpp"

namespace checked_nccl {
namespace {

constexpr std::size_t kMostNamed = 4;

void describeTwins(const Arrivals& arrivals, const Startup& startup, Finding& finding) {
  finding.suspects = arrivals.twice;
  finding.summary = cat(rankList(arrivals.twice), agree(arrivals.twice, " is", " are"),
                        " claimed by more than one process in ", startup.call);
  for (std::size_t i = 0; i < std::min(arrivals.twice.size(), kMostNamed); ++i) {
    std::vector<std::string> claimants;
    for (const Process& process : arrivals.processes) {
      if (process.rank == arrivals.twice[i]) {
        claimants.push_back(cat("pid ", process.pid, " on ", process.host));
      }
    }
    finding.note("claimed_twice"_code, "rank ", arrivals.twice[i], " is claimed by ",
                 join(claimants, ", and by "));
  }
  finding.help("own_rank"_code,
               "Give each process a RANK of its own, counted over all hosts; LOCAL_RANK and the "
               "node's number repeat. "
               "If one of them is of another job, end it or choose another MASTER_PORT.");
}

void describeSizes(const Arrivals& arrivals, const Startup& startup, Finding& finding) {
  std::vector<Ranks> classes;
  for (const Arrivals::Party& party : arrivals.parties) {
    classes.push_back(party.ranks);
  }
  finding.suspects = minority(classes);
  finding.summary =
      cat(finding.suspects.empty() ? "the ranks" : rankList(finding.suspects),
          agree(finding.suspects, " differs", " differ"), " in world size in ", startup.call);
  finding.help("same_world_size"_code,
               "Give every process the same WORLD_SIZE or world_size=: the number of processes on "
               "all hosts.");
}

void describeAbsence(const Ranks& absent, bool hostIsWaiting, const Startup& startup,
                     Finding& finding) {
  if (absent.empty()) {
    finding.suspects = {0};
    finding.summary =
        cat("rank 0 has made the store, but has not come to the checker in ", startup.call);
    finding.help(
        "first_rank_waits"_code,
        "Rank 0 waits until as many processes as its own world size have connected. Check its "
        "WORLD_SIZE, and that it uses the checker too.");
    return;
  }
  finding.suspects = absent;
  finding.summary =
      cat(rankList(absent), agree(absent, " has", " have"), " not come to ", startup.call);
  finding.help(
      "find_the_absent"_code, "Check that ", rankList(absent), agree(absent, " was", " were"),
      " started, with this MASTER_ADDR and MASTER_PORT, and read ",
      agree(absent, "its log", "their logs"),
      " for an early end or a hold-up. If the job has no such rank, the world size is too large.",
      hostIsWaiting ? "" : " A rank that runs without the checker counts as absent too.");
}

}  // namespace

Arrivals countArrivals(const std::vector<Arrival>& arrived) {
  Arrivals arrivals;
  std::map<Rank, std::size_t> claims;
  for (const Arrival& arrival : arrived) {
    ++claims[arrival.process.rank];
  }
  for (const auto& [rank, count] : claims) {
    append(arrivals.twice, count > 1 ? Ranks{rank} : Ranks{});
  }
  const Rank lastTwinNamed =
      arrivals.twice.empty() ? -1 : arrivals.twice[std::min(arrivals.twice.size(), kMostNamed) - 1];
  for (const Arrival& arrival : arrived) {
    const Rank rank = arrival.process.rank;
    auto party =
        std::ranges::find(arrivals.parties, arrival.worldSize, &Arrivals::Party::worldSize);
    Ranks& ranks =
        (party != arrivals.parties.end()
             ? *party
             : arrivals.parties.emplace_back(Arrivals::Party{arrival.worldSize, {}, arrival.site}))
            .ranks;
    if (ranks.size() < kMostNamed || (claims[rank] > 1 && rank <= lastTwinNamed)) {
      arrivals.processes.push_back(arrival.process);
    }
    ranks.push_back(rank);
  }
  for (Arrivals::Party& party : arrivals.parties) {
    party.ranks = sorted(std::move(party.ranks));
  }
  std::ranges::stable_sort(arrivals.parties, std::greater{},
                           [](auto& party) { return party.ranks.size(); });
  std::ranges::stable_sort(arrivals.processes, {}, &Process::rank);
  return arrivals;
}

std::optional<Finding> diagnoseStartup(const Arrivals& arrivals, const Startup& startup) {
  Finding finding{.kind = Kind::Startup,
                  .group = "default",
                  .outcome = "The job has not formed.",
                  .processes = arrivals.processes,
                  .sinceEpoch = Time(arrivals.nanosecondsSinceEpoch)};
  Ranks present;
  for (const auto& [worldSize, ranks, site] : arrivals.parties) {
    append(present, ranks);
    finding.rows.push_back({.ranks = ranks,
                            .state = {"waits_for_job"_code, cat("waits in ", startup.call,
                                                                ", with world size ", worldSize)},
                            .stack = site->stack});
  }
  Ranks absent(static_cast<std::size_t>(arrivals.parties.front().worldSize));
  std::iota(absent.begin(), absent.end(), 0);
  absent = without(absent, present);
  if (absent.empty() && !arrivals.conflicts()) {
    return std::nullopt;
  }
  const bool latecomers = arrivals.formed != 0 && !arrivals.conflicts() &&
                          (present.size() == 1 || present.front() >= arrivals.formed);
  if (latecomers) {
    finding.summary = cat("no other rank has come to ", startup.call, " with ", rankList(present));
    finding.note("formed_before"_code, "a job of ",
                 counted(static_cast<std::uint64_t>(arrivals.formed), "rank"),
                 " has formed at this store before");
    finding.help("one_too_many"_code,
                 "If that job is still running, this process is one too many: check its RANK and "
                 "WORLD_SIZE. "
                 "If the job has been started again, read the logs of ",
                 rankList(absent), ".");
    return finding;
  }
  const bool hostIsWaiting = startup.firstHostsStore && contains(absent, 0);
  if (hostIsWaiting) {
    absent.erase(absent.begin());
    finding.rows.push_back(
        {.ranks = {0}, .state = {"hosts_store"_code, "hosts the store, and has come no further"}});
  }
  if (!absent.empty()) {
    finding.rows.push_back({.ranks = absent, .state = {"not_come"_code, "has not come"}});
  }
  if (!arrivals.twice.empty()) {
    describeTwins(arrivals, startup, finding);
  } else if (arrivals.parties.size() > 1) {
    describeSizes(arrivals, startup, finding);
  } else {
    describeAbsence(absent, hostIsWaiting, startup, finding);
  }
  return finding;
}

Finding describeUnreachableStore(const Process& self, const SitePtr& site,
                                 const std::string& address, const std::string& why) {
  Finding finding{.kind = Kind::Startup,
                  .group = "default",
                  .summary = cat("rank ", self.rank, " cannot reach the store at ", address,
                                 " in init_process_group"),
                  .rows = {{.ranks = {self.rank},
                            .state = {"connects"_code, "tries to connect"},
                            .stack = site->stack}},
                  .outcome = "The job has not formed.",
                  .processes = {self}};
  finding.note("connection_failed"_code, "the last try ended with: ", why);
  if (self.rank == 0) {
    finding.help("own_address"_code, "MASTER_ADDR must be an address of rank 0's own host.");
  } else {
    finding.help("reach_the_store"_code,
                 "Check that rank 0 is running, that MASTER_ADDR is an address of its host, that "
                 "MASTER_PORT is "
                 "the same on every rank, and that no firewall blocks it.");
  }
  return finding;
}

}  // namespace checked_nccl
