// A message is one byte for its type, then its body: raw votes for a MergedVotes, and else JSON,
// which in an Offer follows a raw header. A struct is a JSON array of its fields, since both ends
// run the same protocol version.

#include "core/protocol/wire.hpp"

#include <bit>
#include <boost/pfr/core.hpp>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>

namespace checked_nccl {
namespace {

using WireJson = nlohmann::json;

template <typename T>
concept Scalar = std::is_integral_v<T> || std::is_same_v<T, std::string>;

void require(bool condition) {
  if (!condition) {
    throw std::invalid_argument("malformed message");
  }
}

// Conditions that the types cannot express, and that the code which reads a message relies on.
template <typename T>
void validate(const T& /*value*/) {}
void validate(const OpenTransfer& open) { require(open.call != nullptr); }
void validate(const Wait& wait) { require(wait.call != nullptr); }
void validate(const SiteDivergence& divergence) { require(divergence.at.call != nullptr); }
void validate(const Call& call) { require(call.site != nullptr); }
void validate(const ValueSummary& summary) {
  require(summary.call != nullptr && (!summary.arithmetic || !summary.call->tensors.empty()));
}
void validate(const Arithmetic& arithmetic) {
  require(arithmetic.integerBits >= 0 && arithmetic.integerBits <= 64);
}
void validate(const Sketch& sketch) {
  require(std::max({sketch.sums.size(), sketch.squares.size(), sketch.words.size()}) <= kColumns);
}
void validate(const Verdict& verdict) { require(verdict.report != nullptr); }
void validate(const Farewell& farewell) { require(farewell.status != nullptr); }
void validate(const Reply& reply) {
  require(reply.status != nullptr);
  for (const StatusPtr& farewell : reply.farewells) {
    require(farewell != nullptr);
  }
}

/// The overloads are members so that each can call any other.
struct Codec {
  template <Scalar T>
  static WireJson put(const T& value) {
    return value;
  }
  template <Scalar T>
  static void get(const WireJson& json, T& value) {
    require(!json.is_number_float());
    json.get_to(value);
  }

  /// As its bits, since JSON has no NaN or infinity.
  static WireJson put(double value) { return std::bit_cast<std::uint64_t>(value); }
  static void get(const WireJson& json, double& value) {
    std::uint64_t bits = 0;
    get(json, bits);
    value = std::bit_cast<double>(bits);
  }

  static WireJson put(Op op) { return static_cast<std::size_t>(op); }
  static void get(const WireJson& json, Op& op) {
    std::size_t number = 0;
    get(json, number);
    require(number < kOpCount);
    op = static_cast<Op>(number);
  }

  static WireJson put(GpuChoice gpuChoice) { return static_cast<int>(gpuChoice); }
  static void get(const WireJson& json, GpuChoice& gpuChoice) {
    std::size_t number = 0;
    get(json, number);
    require(number <= static_cast<std::size_t>(GpuChoice::NotChosen));
    gpuChoice = static_cast<GpuChoice>(number);
  }

  static WireJson put(const SitePtr& site) {
    return WireJson::array({put(site->stack), site->via, site->exempt});
  }
  static void get(const WireJson& json, SitePtr& site) {
    Stack stack;
    get(json.at(0), stack);
    site = makeSite(std::move(stack), json.at(1).get<std::string>(), json.at(2).get<bool>());
  }

  template <typename T>
  static WireJson put(const std::vector<T>& values) {
    WireJson json = WireJson::array();
    for (const T& value : values) {
      json.push_back(put(value));
    }
    return json;
  }
  template <typename T>
  static void get(const WireJson& json, std::vector<T>& values) {
    require(json.is_array());
    for (const WireJson& item : json) {
      get(item, values.emplace_back());
    }
  }

  template <typename T>
  static WireJson put(const std::optional<T>& value) {
    return value ? put(*value) : WireJson();
  }
  template <typename T>
  static void get(const WireJson& json, std::optional<T>& value) {
    if (!json.is_null()) {
      get(json, value.emplace());
    }
  }

  template <typename T>
  static WireJson put(const std::shared_ptr<const T>& value) {
    return value ? put(*value) : WireJson();
  }
  template <typename T>
  static void get(const WireJson& json, std::shared_ptr<const T>& value) {
    if (!json.is_null()) {
      auto made = std::make_shared<T>();
      get(json, *made);
      value = std::move(made);
    }
  }

  template <typename T>
    requires std::is_aggregate_v<T>
  static WireJson put(const T& value) {
    WireJson json = WireJson::array();
    boost::pfr::for_each_field(value, [&](const auto& field) { json.push_back(put(field)); });
    return json;
  }
  template <typename T>
    requires std::is_aggregate_v<T>
  static void get(const WireJson& json, T& value) {
    require(json.is_array() && json.size() == boost::pfr::tuple_size_v<T>);
    std::size_t next = 0;
    boost::pfr::for_each_field(value, [&](auto& field) { get(json[next++], field); });
    validate(value);
  }
};

struct VotesHeader {
  Id lane;
  Seq first;
  std::uint64_t down;
};

std::string body(const MergedVotes& merged) {
  const VotesHeader header{merged.lane, merged.first, merged.down ? 1U : 0U};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  return bytes.append(reinterpret_cast<const char*>(merged.votes.data()),
                      merged.votes.size() * sizeof(Vote));
}

void parse(std::string_view bytes, MergedVotes& merged) {
  VotesHeader header{};
  require(bytes.size() > sizeof header && (bytes.size() - sizeof header) % sizeof(Vote) == 0);
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  merged = {header.lane, header.first, header.down != 0,
            std::vector<Vote>(bytes.size() / sizeof(Vote))};
  std::memcpy(merged.votes.data(), bytes.data(), bytes.size());
}

struct OfferHeader {
  Id lane;
  Seq number;
};

/// Programs send the same few messages over and over, and a call's stack is slow to code.
template <typename Cache, typename Key, typename Make>
const typename Cache::mapped_type& remembered(Cache& cache, const Key& key, Make make) {
  constexpr std::size_t kMostKept = 64;
  if (const auto found = cache.find(key); found != cache.end()) {
    return found->second;
  }
  if (cache.size() == kMostKept) {
    cache.clear();
  }
  return cache.emplace(key, make()).first->second;
}

std::string text(const WireJson& json) {
  return json.dump(-1, ' ', false, WireJson::error_handler_t::replace);
}

std::string body(const Offer& offer) {
  thread_local std::map<CallPtr, std::string> cache;
  const OfferHeader header{offer.lane, offer.number};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) +
         remembered(cache, offer.call, [&] { return text(Codec::put(offer.call)); });
}

void parse(std::string_view bytes, Offer& offer) {
  thread_local std::map<std::string, CallPtr, std::less<>> cache;
  OfferHeader header{};
  require(bytes.size() > sizeof header);
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  offer = {header.lane, header.number, remembered(cache, bytes, [&] {
             CallPtr call;
             Codec::get(WireJson::parse(bytes), call);
             require(call != nullptr);
             return call;
           })};
}

template <typename T>
std::string body(const T& message) {
  return text(Codec::put(message));
}

template <typename T>
void parse(std::string_view bytes, T& message) {
  Codec::get(WireJson::parse(bytes), message);
}

template <std::size_t kType = 0>
Message parseAs(std::size_t type, std::string_view bytes) {
  if constexpr (kType + 1 < std::variant_size_v<Message>) {
    if (type != kType) {
      return parseAs<kType + 1>(type, bytes);
    }
  }
  require(type == kType);
  std::variant_alternative_t<kType, Message> message;
  parse(bytes, message);
  return message;
}

}  // namespace

std::string encode(const Message& message) {
  return static_cast<char>(message.index()) +
         std::visit([](const auto& content) { return body(content); }, message);
}

std::optional<Message> decode(std::string_view bytes) {
  try {
    require(!bytes.empty());
    return parseAs(static_cast<unsigned char>(bytes.front()), bytes.substr(1));
  } catch (const WireJson::exception&) {
    return std::nullopt;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

}  // namespace checked_nccl
