// The members form a tree, and each deals only with its parent and its children:
//
//   store     each writes an entry; summaries of the entries go up, and the whole one comes down
//   sockets   the contacts go up, and the table of all of them comes down
//   store     word goes up that all have the table, and have finished with the store
//   sockets   leave to go on comes down
//
// Only members that disagree read each other's entries, to say who has what. Every build must keep
// the keys "meeting", "1/..." and "2/...", and their form, so that any two can refuse each
// other.

#include "transport/startup/rendezvous.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/base/check.hpp"
#include "core/base/hash.hpp"
#include "core/base/ranks.hpp"
#include "transport/link/host.hpp"
#include "transport/startup/arrival_check.hpp"

namespace checked_nccl {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contact, host, name, token, address, port)

namespace {

using Json = nlohmann::json;
using namespace std::chrono_literals;

constexpr const char* kRendezvousKey = "checked_nccl/meeting";
constexpr const char* kVersion = "the version of checked_nccl";
constexpr const char* kSize = "the number of ranks";

/// What a set of members have in common.
struct Alike {
  bool settings = true;
  bool host = true;
  bool network = true;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Alike, settings, host, network)

/// A row of the table of contacts is a packet: these bytes, the address, a space and the host's
/// name.
struct ContactRow {
  Rank rank;
  std::uint32_t port;
  std::int64_t pid;
  std::uint64_t host;
  std::uint64_t name;
  Token token;
};

/// Describes the first setting on which the members' entries differ. The version goes first, since
/// another version may have other settings.
std::string disagreement(const Ranks& members, const Json& entries) {
  std::vector<std::string> names = {kVersion};
  for (const auto& item : entries.at(0).at(1).at("settings").items()) {
    names.push_back(item.key());
  }
  for (const std::string& name : names) {
    std::map<std::string, Ranks> byValue;
    for (std::size_t i = 0; i < members.size(); ++i) {
      byValue[entries.at(i).at(1).at("settings").value(name, "unknown")].push_back(members[i]);
    }
    std::vector<std::string> parts;
    for (const auto& [value, ranks] : byValue) {
      parts.push_back(cat(value, " on ", rankList(ranks)));
    }
    if (parts.size() > 1) {
      return cat("checked_nccl: the ranks disagree on ", name, ": ", join(parts, "; "),
                 ". It must be the same on every rank.");
    }
  }
  return "checked_nccl: the ranks disagree on which settings there are.";
}

/// One member's part in one rendezvous.
class Member {
 public:
  Member(Store& store, const RendezvousRequest& request, Network* network)
      : store_(store), request_(request), network_(network) {
    const Ranks& members = request.members;
    INVARIANT(contains(members, request.self));
    const TreePlace place(members, request.self);
    parent_ = place.parent.value_or(kAnyRank);
    children_ = place.children;
    Json settings = request.shared;
    settings.emplace(kVersion, cat("build ", buildIdentity()));
    settings.emplace(kSize, cat(members.size()));
    if (request.startup) {
      roll_.emplace(store, *request.startup, request.self, static_cast<Rank>(members.size()),
                    request.optOut ? kForever : request.stall, request.announce);
    }
    entry_ = {nonce_,
              {{"settings", settings},
               {"host", network != nullptr ? network->contact().host : 0},
               {"network", networkIdentity()}}};
  }

  std::uint64_t id() const { return std::stoull(id_); }

  /// Throws if the members' settings differ.
  Alike compare() {
    if (first() && !children_.empty()) {
      store_.set(kRendezvousKey, id_);
    }
    std::optional<Alike> all;
    pollStore([&] {
      if (!first() && !enter()) {
        return false;
      }
      summarise();
      all = first() ? progress_.below : answer();
      return all.has_value();
    });
    allCame_ = true;
    if (!all->settings) {
      refuse();
    }
    if (roll_) {
      roll_->finish();
      roll_.reset();
    }
    Json nonces = Json::array();
    for (const Json& entry : *progress_.childEntries) {
      nonces.push_back(entry.at(0));
    }
    tellChildren("answer", {nonces, *all});
    return *all;
  }

  /// Gives the network every member's contact, and returns the members that were new to it.
  Ranks exchangeContacts() {
    const Contact own = network_->contact();
    tellChildren("contact", own);
    const ContactRow ownRow{request_.self, own.port, own.pid, own.host, own.name, own.token};
    std::string table = packet(cat(bytesOf(ownRow), own.address, " ", own.hostName));
    for (const Rank child : children_) {
      table += receive("contacts", child);
    }
    if (!first()) {
      contacts_[parent_] = await("contact", {parent_}).at(0).get<Contact>();
      send("contacts", {parent_}, table);
      table = receive("table", parent_);
    }
    Ranks newcomers;
    PacketReader rows;
    rows.feed(table);
    while (const auto bytes = rows.next()) {
      ContactRow row{};
      INVARIANT(bytes->size() >= sizeof row);
      std::memcpy(&row, bytes->data(), sizeof row);
      const std::string text(bytes->substr(sizeof row));
      const std::size_t space = text.find(' ');
      const Contact contact{row.host,
                            row.name,
                            row.token,
                            text.substr(0, space),
                            static_cast<std::uint16_t>(row.port),
                            text.substr(space + 1),
                            row.pid};
      if (network_->add(row.rank, contact)) {
        newcomers.push_back(row.rank);
      }
      if (contains(children_, row.rank)) {
        contacts_[row.rank] = contact;
      }
    }
    send("table", children_, table);
    return sorted(newcomers);
  }

  /// The first member usually hosts the store, so it stays until all have finished with the store.
  /// The others stay until all have the table, so that every message can be answered.
  void finish() {
    await("done", children_);
    tellParent("done", nullptr);
    if (network_ != nullptr) {
      if (!first()) {
        receive("go", parent_);
      }
      send("go", children_, "");
    }
  }

 private:
  bool first() const { return parent_ == kAnyRank; }
  Ranks others() const { return without(request_.members, {request_.self}); }

  /// Writes this member's entry for the rendezvous that the store names. That may be an earlier
  /// rendezvous, so the name is read again from time to time. Returns false while there is no name.
  bool enter() {
    constexpr Time kLookAgain = 500ms;
    if (!lookedAt_ || monotonicNow() > *lookedAt_ + kLookAgain) {
      const auto named = store_.tryGet({kRendezvousKey});
      if (!named) {
        return false;
      }
      lookedAt_ = monotonicNow();
      if (std::exchange(id_, named->front()) != named->front()) {
        progress_ = {};
        tellParent("1", entry_);
      }
    }
    return true;
  }

  /// Tells the parent what this member and all below it have in common, once that is known.
  void summarise() {
    std::optional<Json>& entries = progress_.childEntries;
    std::optional<Alike>& below = progress_.below;
    entries = entries ? entries : tryGet("1", children_);
    if (below || !entries) {
      return;
    }
    const auto same = [&](const char* field) {
      return std::ranges::all_of(*entries, [&](const Json& child) {
        return child.at(1).at(field) == entry_.at(1).at(field);
      });
    };
    if (!same("settings")) {
      below = {.settings = false};  // A child of another build may never write a summary.
    } else if (const auto summaries = tryGet("summary", children_)) {
      below = {true, same("host"), same("network")};
      for (const Alike part : *summaries) {
        below = {below->settings && part.settings, below->host && part.host,
                 below->network && part.network};
      }
    }
    if (below) {
      tellParent("summary", *below);
    }
  }

  /// What all have in common. Only an answer with this member's nonce is of the present rendezvous.
  std::optional<Alike> answer() {
    const auto given = tryGet("answer", {parent_});
    if (given && holds(given->at(0).at(0), nonce_)) {
      return given->at(0).at(1).get<Alike>();
    }
    const auto text = store_.tryGet({key("1", "table")});
    allEntries_ = text ? Json::parse(text->front()) : Json::array();
    return holds(allEntries_, entry_) ? std::optional(Alike{.settings = false}) : std::nullopt;
  }

  [[noreturn]] void refuse() {
    if (first()) {
      allEntries_ = await("1", others());
      allEntries_.insert(allEntries_.begin(), entry_);
      store_.set(key("1", "table"), allEntries_.dump());
      await("2", others());
    }
    tellParent("2", nullptr);
    const auto alike = [&](const char* name) {
      const auto valueIn = [&](const Json& entry) {
        return entry.at(1).at("settings").value(name, "");
      };
      return std::ranges::all_of(
          allEntries_, [&](const Json& other) { return valueIn(other) == valueIn(entry_); });
    };
    if (roll_ && alike(kVersion) && !alike(kSize)) {  // The arrival check has the better report.
      const Time end = monotonicNow() + 10s;
      pollStore([&] { return monotonicNow() > end; });
    }
    throw std::invalid_argument(disagreement(request_.members, allEntries_));
  }

  static bool holds(const Json& list, const Json& item) {
    return std::find(list.begin(), list.end(), item) != list.end();
  }

  std::string key(std::string_view step, const auto& writer) const {
    return cat("checked_nccl/", id_, "/", step, "/", writer);
  }

  void tellParent(std::string_view step, const Json& value) {
    if (!first()) {
      store_.set(key(step, request_.self), value.dump());
    }
  }

  void tellChildren(std::string_view step, const Json& value) {
    if (!children_.empty()) {
      store_.set(key(step, request_.self), value.dump());
    }
  }

  /// What `writers` have set for a step, or nothing until all of them have.
  std::optional<Json> tryGet(std::string_view step, const Ranks& writers) {
    std::vector<std::string> keys;
    for (const Rank writer : writers) {
      keys.push_back(key(step, writer));
    }
    const auto texts = keys.empty() ? std::optional(keys) : store_.tryGet(keys);
    return texts ? std::make_optional(Json::parse(bracketed(*texts))) : std::nullopt;
  }

  Json await(std::string_view step, const Ranks& writers) {
    std::optional<Json> values;
    pollStore([&] { return (values = tryGet(step, writers)).has_value(); });
    return *values;
  }

  /// Returns only when the bytes have arrived, since the program may end right after the
  /// rendezvous.
  void send(std::string_view step, const Ranks& ranks, std::string_view bytes) {
    const Id key = hashOf(id_, step, request_.self);
    std::map<Rank, std::function<bool()>> left;
    for (const Rank rank : ranks) {
      left[rank] = network_->deliver(rank, contacts_.at(rank), key, bytes);
    }
    for (const auto& [rank, done] : left) {
      pollSocket(rank, done);
    }
  }

  std::string receive(std::string_view step, Rank from) {
    const Id key = hashOf(id_, step, from);
    std::optional<std::string> bytes;
    pollSocket(from, [&] { return (bytes = network_->takeDelivery(key)).has_value(); });
    return *bytes;
  }

  void pollStore(const std::function<bool()>& done) {
    const auto step = [&] {
      try {
        const bool ended = done();
        if (roll_ && !ended) {
          roll_->poll();
        }
        return ended;
      } catch (const StartupFailure&) {
        throw;
      } catch (const std::exception&) {
        if (roll_) {
          roll_->explain();
        }
        throw;
      }
    };
    poll(step, [&] {
      Ranks absent = first() ? others() : Ranks{};
      std::erase_if(absent, [&](Rank rank) { return tryGet("1", {rank}).has_value(); });
      return cat(absent.empty() ? "the other ranks" : rankList(absent),
                 " to make this group. Every member must make it, and with the checker.");
    });
  }

  void pollSocket(Rank rank, const std::function<bool()>& done) const {
    poll(done, [&] {
      return cat("rank ", rank,
                 " on the checker's own sockets. All ranks came to make this group, ",
                 "so one has ended since, or the hosts cannot connect to each other. Check the ",
                 "firewall, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.");
    });
  }

  void leaveUnlessAwaited(Time waited) const {
    if (!allCame_ && waited >= request_.optOut->maxWait) {
      throw NotAllCame(cat(roll_ ? roll_->absentees() : "not all its members have come",
                           " with the checker within ", seconds(request_.optOut->maxWait)));
    }
    if (store_.tryGet({request_.optOut->key})) {
      throw NotAllCame("another rank has given it up");
    }
  }

  /// Polls, since a store's own waits block its other users and cannot be interrupted.
  void poll(const std::function<bool()>& done, const std::function<std::string()>& awaited) const {
    const Time start = monotonicNow();
    bool noticed = false;
    while (!done()) {
      const Time waited = monotonicNow() - start;
      if (request_.optOut && waited >= std::min<Time>(100ms, request_.optOut->maxWait)) {
        leaveUnlessAwaited(waited);
      }
      if (waited >= request_.timeout) {
        if (roll_) {
          roll_->explain();
        }
        throw std::runtime_error(cat("checked_nccl: waited ", seconds(waited), " for ", awaited()));
      }
      if (waited >= request_.stall && !request_.optOut && (!roll_ || roll_->allCame()) &&
          !std::exchange(noticed, true)) {
        request_.announce(notice("rendezvous_stall"_finding,
                                 cat("waited ", seconds(waited), " for ", awaited())));
      }
      request_.checkInterrupt();
      std::this_thread::sleep_for(std::clamp<Time>(waited / 16, 200us, 100ms));
    }
  }

  /// How far `summarise` has got in the rendezvous `id_`.
  struct Progress {
    std::optional<Json> childEntries;
    std::optional<Alike> below;
  };

  Store& store_;
  const RendezvousRequest& request_;
  Network* network_;
  Rank parent_ = kAnyRank;
  Ranks children_;
  std::map<Rank, Contact> contacts_;  ///< Of the parent and the children.
  std::uint64_t nonce_ = randomNumber();
  std::string id_ = cat(nonce_);  ///< The first member's nonce names the rendezvous.
  std::optional<Time> lookedAt_;
  Json entry_;
  Json allEntries_;  ///< Only where the members disagree.
  Progress progress_;
  bool allCame_ = false;
  std::optional<ArrivalCheck> roll_;  ///< Until all members are known to have come.
};

}  // namespace

Rendezvous meet(Store& store, const RendezvousRequest& request, Network* network) {
  Member member(store, request, network);
  const Alike alike = member.compare();
  Rendezvous rendezvous{.id = member.id()};
  const InterfaceChoice choice(networkInterfaces(), request.interfaces, request.carriers,
                               alike.network);
  const auto resolve = [] { return hostNameAddresses(); };
  if (choice.overridesGloo()) {
    rendezvous.glooAddress = choice.address(resolve);
  }
  if (network != nullptr) {
    if (!alike.host) {
      network->listenOnTcp(choice.address(resolve));
    }
    rendezvous.newcomers = member.exchangeContacts();
  }
  member.finish();
  return rendezvous;
}

}  // namespace checked_nccl
