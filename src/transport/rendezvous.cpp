#include "transport/rendezvous.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/base/text.hpp"
#include "core/protocol/wire.hpp"
#include "os/os.hpp"
#include "transport/host.hpp"

namespace checked_nccl {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contact, host, name, token, address, port)

namespace {

using Json = nlohmann::json;
using namespace std::chrono_literals;

/// Gives every member the values of all. The first member collects them and publishes one table,
/// so the others each make the same few store calls however large the group is.
class Exchange {
 public:
  Exchange(Store& store, const MeetingRequest& request)
      : store_(store), request_(request), members_(request.members), self_(request.self) {
    if (collects() && members_.size() > 1) {
      store.set("checked_nccl/meeting", id_);
    }
  }

  std::uint64_t id() const { return std::stoull(id_); }

  std::vector<Json> gather(const Json& value) {
    const Json entry = {nonce_, value};
    ++round_;
    Json table;
    if (collects()) {
      table = collect(entry);
      if (members_.size() > 1) {
        store_.set(key("table"), table.dump());
      }
    } else {
      table = awaitTable(entry);
    }
    std::vector<Json> values;
    for (const Json& row : table) {
      values.push_back(row.at(1));
    }
    return values;
  }

  /// The first member usually hosts the store, so it stays until all have read their tables.
  void adjourn() {
    ++round_;
    if (collects()) {
      collect({});
    } else {
      store_.set(key(cat(self_)), "null");
    }
  }

 private:
  bool collects() const { return self_ == members_.front(); }
  std::string key(const std::string& name) const {
    return cat("checked_nccl/", id_, "/", round_, "/", name);
  }

  Json collect(const Json& own) {
    const Ranks others(members_.begin() + 1, members_.end());
    std::vector<std::string> keys;
    for (const Rank member : others) {
      keys.push_back(key(cat(member)));
    }
    Json table = Json::array({own});
    const auto absent = [&] {
      Ranks ranks = others;
      std::erase_if(ranks, [&](Rank rank) { return store_.tryGet({key(cat(rank))}).has_value(); });
      return rankList(ranks);
    };
    poll(absent, [&] {
      const auto values = keys.empty() ? std::optional(keys) : store_.tryGet(keys);
      for (const std::string& value : values.value_or(std::vector<std::string>{})) {
        table.push_back(Json::parse(value));
      }
      return values.has_value();
    });
    return table;
  }

  Json awaitTable(const Json& entry) {
    Json table;
    constexpr Time kLookAgain = 500ms;
    bool entered = false;
    Time lookedAt{};
    poll([] { return std::string("the other ranks"); },
         [&] {
           // The meeting named in the store may be an old one, until a table holds our own nonce.
           if (round_ == 1 && (!entered || monotonicNow() > lookedAt + kLookAgain)) {
             lookedAt = monotonicNow();
             const auto named = store_.tryGet({"checked_nccl/meeting"});
             if (!named) {
               return false;
             }
             entered = std::exchange(id_, named->front()) == named->front();
           }
           if (!std::exchange(entered, true)) {
             store_.set(key(cat(self_)), entry.dump());
           }
           const auto text = store_.tryGet({key("table")});
           table = text ? Json::parse(text->front()) : Json::array();
           return std::find(table.begin(), table.end(), entry) != table.end();
         });
    return table;
  }

  /// Polls, since a store's own waits block its other users and cannot be interrupted.
  void poll(const std::function<std::string()>& absent, const std::function<bool()>& done) const {
    const Time start = monotonicNow();
    bool noticed = false;
    while (!done()) {
      const Time waited = monotonicNow() - start;
      const auto complaint = [&] {
        return cat(
            "waited ", seconds(waited), " for ", absent(),
            " to make this group. Every rank must make it with the same backend name and the "
            "same CHECKED_NCCL setting.");
      };
      if (waited >= request_.timeout) {
        throw std::runtime_error("checked_nccl: " + complaint());
      }
      if (waited >= request_.stall && !std::exchange(noticed, true)) {
        printLine("checked_nccl: notice: " + complaint());
      }
      request_.checkInterrupt();
      std::this_thread::sleep_for(std::clamp<Time>(waited / 16, 200us, 100ms));
    }
  }

  Store& store_;
  const MeetingRequest& request_;
  const Ranks& members_;
  Rank self_;
  std::uint64_t nonce_ = randomNumber();
  std::string id_ = cat(nonce_);
  int round_ = 0;
};

/// Describes the first setting on which the members disagree, if any.
std::string disagreement(const Ranks& members, const std::vector<Json>& cards) {
  for (const auto& item : cards.front().at("settings").items()) {
    std::map<std::string, Ranks> byValue;
    for (std::size_t i = 0; i < cards.size(); ++i) {
      byValue[cards[i].at("settings").value(item.key(), "unknown")].push_back(members[i]);
    }
    std::vector<std::string> parts;
    for (const auto& [value, ranks] : byValue) {
      parts.push_back(cat(value, " on ", rankList(ranks)));
    }
    if (parts.size() > 1) {
      return cat("checked_nccl: the ranks disagree on ", item.key(), ": ", join(parts, "; "),
                 ". It must be the same on every rank.");
    }
  }
  return {};
}

}  // namespace

Meeting meet(Store& store, const MeetingRequest& request, Network* network) {
  const Ranks& members = request.members;
  Exchange exchange(store, request);
  Json shared = request.shared;
  shared["the version of checked_nccl"] = cat("protocol ", kProtocolVersion);
  const std::vector<Json> cards =
      exchange.gather({{"settings", shared},
                       {"network", networkIdentity()},
                       {"contact", network != nullptr ? network->contact() : Contact{}}});
  if (const std::string complaint = disagreement(members, cards); !complaint.empty()) {
    exchange.adjourn();
    throw std::invalid_argument(complaint);
  }
  Meeting meeting{.id = exchange.id()};
  std::vector<Contact> contacts;
  bool oneHost = true;
  bool oneNetwork = true;
  for (const Json& card : cards) {
    contacts.push_back(card.at("contact").get<Contact>());
    oneHost = oneHost && contacts.back().host == contacts.front().host;
    oneNetwork = oneNetwork && card.at("network") == cards.front().at("network");
  }
  const InterfaceChoice choice(networkInterfaces(), request.interfaces, request.carriers,
                               oneNetwork);
  const auto resolve = [] { return hostNameAddresses(); };
  if (choice.overridesGloo()) {
    meeting.glooAddress = choice.address(resolve);
  }
  if (!oneHost && network != nullptr) {
    network->listenOnTcp(choice.address(resolve));
    contacts = Json(exchange.gather(network->contact())).get<std::vector<Contact>>();
  }
  for (std::size_t i = 0; network != nullptr && i < members.size(); ++i) {
    if (network->add(members[i], contacts.at(i))) {
      meeting.newcomers.push_back(members[i]);
    }
  }
  exchange.adjourn();
  return meeting;
}

}  // namespace checked_nccl
