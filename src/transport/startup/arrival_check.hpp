#pragma once

#include <map>

#include "core/diagnosis/diagnosis.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {

/// Finds out why a job does not form. It needs no particular rank, and starts only after a wait.
///
/// One of the waiting processes counts the others, and is replaced if its heartbeat stops. They
/// sign under a name that it has just chosen, so no key of an earlier job is taken for a process.
class ArrivalCheck {
 public:
  ArrivalCheck(Store& store, Startup startup, Rank self, Rank worldSize, Time stall,
               std::function<void(Finding)> announce);

  /// To be called often. Throws StartupFailure once it is proven that the job cannot form.
  void poll();

  /// Whether it is known that all have come, so that the wait has another cause.
  bool allCame() const { return arrivals_ && !diagnoseStartup(*arrivals_, startup_); }

  /// "rank 1 has not come", as far as that is known.
  std::string absentees() const;

  /// The wait has ended in failure. Throws StartupFailure if it is known who is missing.
  void explain() const;

  /// The job has formed.
  void finish();

 private:
  /// What only the process that counts knows.
  struct Count {
    Time since{};
    bool confirming = false;                   ///< The round before found a conflict.
    std::map<std::uint64_t, Arrival> arrived;  ///< By slot.
    Time nextSweep{};
  };

  void readHeartbeat();
  void beginRound(bool confirming);
  void sign();
  void count();
  void sweep();
  void publish();
  void follow();
  [[noreturn]] void refuse();
  void linger();
  bool allHaveRead();
  std::string key(const auto&... parts) const;

  template <typename Record>
  std::optional<Record> read(const std::string& key);

  Store& store_;
  const Startup startup_;
  const Time stall_;
  std::function<void(Finding)> announce_;
  const Arrival self_;
  const Time start_;
  Time nextPoll_;
  Time heardAt_{};
  std::optional<Heartbeat> heartbeat_;
  bool alive_ = false;  ///< The heartbeat has been seen to change.
  std::uint64_t signedRound_ = 0;
  std::optional<Count> count_;
  std::optional<Arrivals> arrivals_;
  std::uint64_t version_ = 0;  ///< Of `arrivals_`.
  bool noticed_ = false;
};

}  // namespace checked_nccl
