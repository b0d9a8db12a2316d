#include "transport/startup/arrival_check.hpp"

#include <unistd.h>

#include <utility>

#include "core/base/hash.hpp"
#include "core/base/ranks.hpp"
#include "core/protocol/wire.hpp"
#include "transport/link/host.hpp"
#include "transport/startup/rendezvous.hpp"

namespace checked_nccl {
namespace {

using namespace std::chrono_literals;

constexpr Time kBeat = 100ms;
constexpr Time kLease = 2s;       ///< Of silence, after which another process counts.
constexpr Time kSigning = 500ms;  ///< Until all that are waiting have signed.
constexpr Time kStragglers = 3s;  ///< How long a proven conflict waits for the other processes.
constexpr std::uint64_t kSpareSlots = 64;  ///< For processes whose rank is taken, or out of range.

/// Keeps the load on the store flat in a large job.
Time scaled(Time time, Rank worldSize) { return time + time * worldSize / 512; }

/// A program that tries again at once must not be given the same refusal.
thread_local std::uint64_t lastRefusedRound = 0;

/// Builds that differ cannot read each other's records.
std::string rollKey(std::string_view name) {
  return cat("checked_nccl/", buildIdentity(), "/", name);
}

}  // namespace

ArrivalCheck::ArrivalCheck(Store& store, Startup startup, Rank self, Rank worldSize, Time stall,
                           std::function<void(Finding)> announce)
    : store_(store),
      startup_(std::move(startup)),
      stall_(stall),
      announce_(std::move(announce)),
      self_{randomNumber(), {self, hostName(), ::getpid()}, worldSize, startup_.site},
      start_(monotonicNow()),
      nextPoll_(start_ + scaled(2 * kBeat, worldSize)) {}

std::string ArrivalCheck::key(const auto&... parts) const {
  return rollKey(cat(heartbeat_->round, "/", parts...));
}

template <typename Record>
std::optional<Record> ArrivalCheck::read(const std::string& key) {
  const auto bytes = store_.tryGet({key});
  return bytes ? decodeRecord<Record>(bytes->front()) : std::nullopt;
}

void ArrivalCheck::poll() {
  if (monotonicNow() < nextPoll_) {
    return;
  }
  readHeartbeat();
  if (!count_ && (!heartbeat_ || heartbeat_->stage == Heartbeat::Stage::Over ||
                  monotonicNow() > heardAt_ + scaled(kLease, self_.worldSize))) {
    beginRound(false);
  }
  if (heartbeat_->round != lastRefusedRound) {
    sign();
    count_ ? count() : follow();
  }
  nextPoll_ = monotonicNow() + scaled(kBeat, self_.worldSize);
}

void ArrivalCheck::readHeartbeat() {
  const std::optional<Heartbeat> latest = read<Heartbeat>(rollKey("heartbeat"));
  if (!latest || !heartbeat_ || latest->round != heartbeat_->round ||
      latest->beats != heartbeat_->beats) {
    alive_ = heardAt_ != Time{};
    heardAt_ = monotonicNow();
  }
  heartbeat_ = latest;
  if (!latest || latest->counter != self_.nonce) {
    count_.reset();
  }
}

void ArrivalCheck::beginRound(bool confirming) {
  count_ = {.since = monotonicNow(), .confirming = confirming};
  heartbeat_ = {.counter = self_.nonce, .round = randomNumber(), .worldSize = self_.worldSize};
  publish();
}

void ArrivalCheck::publish() {
  ++heartbeat_->beats;
  heardAt_ = monotonicNow();
  store_.set(rollKey("heartbeat"), encodeRecord(*heartbeat_));
}

void ArrivalCheck::sign() {
  if (std::exchange(signedRound_, heartbeat_->round) == heartbeat_->round) {
    return;
  }
  const std::string record = encodeRecord(self_);
  const auto take = [&](std::uint64_t slot) {
    const bool free = !store_.tryGet({key(slot)}) && store_.claim(key(slot), record) == record;
    if (free) {
      store_.set(key(slot), record);  // A store that cannot claim has kept nothing.
    }
    return free;
  };
  const auto size = static_cast<std::uint64_t>(heartbeat_->worldSize);
  const auto rank = static_cast<std::uint64_t>(self_.process.rank);
  bool taken = rank < size && take(rank);
  for (std::uint64_t slot = size; !taken && slot < size + kSpareSlots; ++slot) {
    taken = take(slot);
  }
}

void ArrivalCheck::sweep() {
  const auto size = static_cast<std::uint64_t>(self_.worldSize);
  for (std::uint64_t slot = 0; slot < size || count_->arrived.contains(slot - 1) || slot == size;
       ++slot) {
    if (count_->arrived.contains(slot)) {
      continue;
    }
    if (std::optional<Arrival> arrival = read<Arrival>(key(slot))) {
      count_->arrived.emplace(slot, std::move(*arrival));
    }
    if (monotonicNow() > heardAt_ + kLease / 4) {
      publish();
    }
  }
}

void ArrivalCheck::count() {
  const Time age = monotonicNow() - count_->since;
  if (age < scaled(kSigning, self_.worldSize) || monotonicNow() < count_->nextSweep) {
    publish();
    return;
  }
  sweep();
  count_->nextSweep = monotonicNow() + scaled(2 * kBeat, 4 * self_.worldSize);
  std::vector<Arrival> arrived;
  for (const auto& [slot, arrival] : count_->arrived) {
    arrived.push_back(arrival);
  }
  if (arrived.empty()) {  // All the slots that it could have had are taken, or cannot be read.
    arrived.push_back(self_);
  }
  Arrivals arrivals = countArrivals(arrived);
  const bool waitedLong = age > scaled(kStragglers, self_.worldSize);
  // A rank that has been started again has signed twice. So a conflict must show in a new round.
  if (arrivals.conflicts() && !count_->confirming) {
    beginRound(true);
    return;
  }
  count_->confirming = count_->confirming && (arrivals.conflicts() || !waitedLong);
  const std::uint64_t version = hashOf(heartbeat_->round, arrived.size());
  if (std::exchange(version_, version) != version) {
    const auto formed = store_.tryGet({rollKey("formed")});
    arrivals.formed = formed ? std::stoi(formed->front()) : 0;
    arrivals.nanosecondsSinceEpoch = sinceEpoch().count();
    store_.set(key("attendance"), encodeRecord(arrivals));
    arrivals_ = std::move(arrivals);
    heartbeat_->version = version;
  }
  const std::size_t expected = static_cast<std::size_t>(arrivals_->parties.front().worldSize) -
                               (startup_.firstHostsStore && !count_->arrived.contains(0) ? 1 : 0);
  if (arrivals_->conflicts() && (arrived.size() >= expected || waitedLong)) {
    heartbeat_->stage = Heartbeat::Stage::Refusing;
    refuse();
  }
  publish();
  const Time waited = monotonicNow() - start_;
  if (auto finding = waited >= stall_ && !noticed_ && !arrivals_->conflicts()
                         ? diagnoseStartup(*arrivals_, startup_)
                         : std::nullopt) {
    noticed_ = true;
    finding->outcome =
        cat("Still waiting after ", seconds(waited), "; this becomes an error at the timeout.");
    announce_(asStall("startup_stall"_finding, "stall at start-up", std::move(*finding)));
  }
}

void ArrivalCheck::follow() {
  if (!alive_ || heartbeat_->version == 0) {
    return;
  }
  if (std::exchange(version_, heartbeat_->version) != heartbeat_->version) {
    arrivals_ = read<Arrivals>(key("attendance"));
  }
  if (heartbeat_->stage == Heartbeat::Stage::Refusing && arrivals_) {
    refuse();
  }
}

bool ArrivalCheck::allHaveRead() {
  sweep();
  std::vector<std::string> keys;
  for (const auto& [slot, arrival] : count_->arrived) {
    keys.push_back(key("read/", arrival.nonce));
  }
  return store_.tryGet(keys).has_value();
}

/// The process that counts stays until all have read the refusal, and rank 0 until it has gone,
/// since the store usually ends with rank 0.
void ArrivalCheck::linger() {
  store_.set(key("read/", self_.nonce), "yes");
  const std::uint64_t round = heartbeat_->round;
  const Time end = monotonicNow() + scaled(kStragglers, self_.worldSize);
  if (count_) {
    for (publish(); !allHaveRead() && monotonicNow() < end; publish()) {
      sleepFor(kBeat / 2);
    }
    heartbeat_->stage = Heartbeat::Stage::Over;
    publish();
  }
  while (self_.process.rank == 0 && heartbeat_ && heartbeat_->round == round &&
         heartbeat_->stage != Heartbeat::Stage::Over && monotonicNow() < end) {
    sleepFor(kBeat / 2);
    readHeartbeat();
  }
}

void ArrivalCheck::refuse() {
  lastRefusedRound = heartbeat_->round;
  Finding finding = diagnoseStartup(*arrivals_, startup_).value();
  try {
    linger();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the store has gone first.
  }
  throw StartupFailure(std::move(finding), version_);
}

std::string ArrivalCheck::absentees() const {
  const auto finding = arrivals_ ? diagnoseStartup(*arrivals_, startup_) : std::nullopt;
  return finding ? finding->summary : "not all ranks have come";
}

void ArrivalCheck::explain() const {
  if (!arrivals_) {
    return;
  }
  const Arrivals& arrivals = *arrivals_;
  const auto lists = [&](const Arrivals::Party& party) {
    return contains(party.ranks, self_.process.rank);
  };
  std::optional<Finding> finding = diagnoseStartup(arrivals, startup_);
  // A count from before this process had signed is out of date.
  if (finding && std::ranges::any_of(arrivals.parties, lists)) {
    // Ranks get here at their own times and by either way, and all must say the same.
    finding->outcome = "The job had not formed when the timeout passed or the store went away.";
    throw StartupFailure(std::move(*finding), version_);
  }
}

void ArrivalCheck::finish() {
  if (self_.process.rank == 0 && self_.worldSize > 1) {
    store_.set(rollKey("formed"), cat(self_.worldSize));
  }
  if (noticed_) {
    announce_(withdrawal("all ranks had come after " + seconds(monotonicNow() - start_)));
  }
}

}  // namespace checked_nccl
