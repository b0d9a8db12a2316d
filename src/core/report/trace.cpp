#include "core/report/trace.hpp"

#include "core/base/hash.hpp"
#include "core/base/text.hpp"
#include "core/call/vote.hpp"
#include "core/report/json.hpp"

namespace checked_nccl {
namespace {

constexpr int kTraceFormat = 1;

Json callToJson(const TracedCall& traced, std::size_t site, const TraceHeader& header) {
  constexpr std::array kOutcomes = {"open", "agreed", "apart", "refused"};
  const auto wallClock = [&](std::optional<Time> time) {
    return time ? Json((*time - header.now + header.sinceEpoch).count()) : Json();
  };
  const Call& call = *traced.call;
  const Vote vote = voteFor(call, 0);
  return {{"seq", orNull(traced.seq)},
          {"op", info(call.op).name},
          {"call", spell(call).text},
          {"label", call.options.label},
          {"purpose", call.purpose.text},
          {"thread", call.thread.value_or("")},
          {"site", site},
          {"site_key", hex(call.site->path)},
          {"fingerprint", hex(hashOf(vote.family, vote.fields, vote.shapes, vote.label))},
          {"peer", traced.peer == kAnyRank ? Json() : Json(traced.peer)},
          {"bytes", call.bytes},
          {"vote", kOutcomes.at(static_cast<std::size_t>(traced.outcome))},
          {"predicted", traced.predicted},
          {"made_ns", wallClock(traced.made)},
          {"agreed_ns", wallClock(traced.agreed)},
          {"ended_ns", wallClock(traced.ended)}};
}

Json waitToJson(const TracedWait& wait) {
  const Call& call = *wait.call;
  return {{"group", hex(wait.id.lane)},
          {"seq", wait.id.p2p ? Json() : Json(wait.id.number)},
          {"peer", wait.id.p2p && call.peer != kAnyRank ? Json(call.peer) : Json()},
          {"op", info(call.op).name},
          {"call", spell(call).text},
          {"stack", toJson(call.site->stack)},
          {"waited_s", inSeconds(wait.waited)},
          {"on_gpu", wait.onGpu},
          {"matched", wait.matched}};
}

Json suppressedToJson(const std::vector<Suppressed>& counts, bool withUnused) {
  Json list = Json::array();
  for (const auto& [line, rule, count, ofWarnings] : counts) {
    if (count != 0 || withUnused) {
      list.push_back({{"line", line},
                      {"rule", rule},
                      {"count", count},
                      {"unit", ofWarnings ? "warning" : "call"}});
    }
  }
  return list;
}

Json coverageToJson(const std::vector<LaneTrace>& lanes) {
  Json list = Json::array();
  for (const LaneTrace& lane : lanes) {
    for (const CoverageRow& row : lane.coverage) {
      list.push_back({{"group", lane.name}, {"device", lane.device}});
      list.back().update(toJson(row));
    }
  }
  return list;
}

Json repeatsToJson(const Repeats& repeats) {
  return listOf(repeats, [](const auto& entry) -> Json {
    return {{"report", hex(entry.first)}, {"count", entry.second}};
  });
}

void addTotals(const Traffic& traffic, Json& json) {
  Traffic::Count total;
  Json ops = Json::object();
  for (std::size_t op = 0; op < kOpCount; ++op) {
    if (const auto [calls, bytes] = traffic.ops[op]; calls != 0) {
      ops[std::string(info(static_cast<Op>(op)).name)] = {{"calls", calls}, {"bytes", bytes}};
      total = {total.calls + calls, total.bytes + bytes};
    }
  }
  Time waited{};
  Json waitedFor = Json::object();
  for (const auto& [rank, time] : traffic.waitedFor) {
    waitedFor[cat(rank)] = inSeconds(time);
    waited += time;
  }
  json.update(
      {{"calls", total.calls},
       {"bytes", total.bytes},
       {"ops", ops},
       {"predicted_calls", traffic.predicted},
       {"predicted_share", static_cast<double>(traffic.predicted) /
                               static_cast<double>(std::max(total.calls, std::uint64_t{1}))},
       {"waited_s", inSeconds(waited)},
       {"waited_for", waitedFor},
       {"arrived_last", traffic.arrivedLast}});
}

}  // namespace

std::string renderTrace(const TraceHeader& header, const std::vector<LaneTrace>& lanes) {
  std::map<const Site*, std::size_t> siteNumbers;
  Json sites = Json::array();
  Json groups = Json::array();
  for (const LaneTrace& lane : lanes) {
    Json calls = Json::array();
    for (const TracedCall& traced : lane.calls) {
      const auto [site, fresh] = siteNumbers.emplace(traced.call->site.get(), sites.size());
      if (fresh) {
        sites.push_back(toJson(traced.call->site->stack));
      }
      calls.push_back(callToJson(traced, site->second, header));
    }
    Waits waits = lane.waits;
    waits.onHost.span = waits.onGpu.span = header.now - header.began;
    groups.push_back({{"id", hex(lane.id)},
                      {"name", lane.name},
                      {"device", lane.device},
                      {"ranks", lane.members},
                      {"failed", lane.failed},
                      {"next_seq", lane.next},
                      {"calls", calls}});
    groups.back().update(toJson(waits));
  }
  return dump({{"format", kTraceFormat},
               {"job", hex(header.job)},
               {"rank", header.rank},
               {"world_size", header.worldSize},
               {"host", header.host},
               {"pid", header.pid},
               {"reason", header.reason},
               {"signal", header.signal.empty() ? Json() : Json(header.signal)},
               {"reports", listOf(header.reports, hex)},
               {"saved_ns", header.sinceEpoch.count()},
               {"observed", !header.enforced},
               {"suppressed", suppressedToJson(header.suppressed, true)},
               {"repeats", repeatsToJson(header.repeats)},
               {"coverage", coverageToJson(lanes)},
               {"at", toJson(header.at)},
               {"waits", listOf(header.waits, waitToJson)},
               {"sites", sites},
               {"groups", groups}},
              -1);
}

std::string renderStats(Rank rank, const std::vector<LaneTrace>& lanes,
                        const std::vector<Suppressed>& suppressed, const Repeats& repeats) {
  Traffic all;
  Json groups = Json::array();
  for (const LaneTrace& lane : lanes) {
    Json group = {{"name", lane.name}, {"device", lane.device}, {"ranks", lane.members}};
    addTotals(lane.traffic, group);
    groups.push_back(std::move(group));
    for (std::size_t op = 0; op < kOpCount; ++op) {
      all.ops[op].calls += lane.traffic.ops[op].calls;
      all.ops[op].bytes += lane.traffic.ops[op].bytes;
    }
    for (const auto& [other, time] : lane.traffic.waitedFor) {
      all.waitedFor[other] += time;
    }
    all.arrivedLast += lane.traffic.arrivedLast;
    all.predicted += lane.traffic.predicted;
  }
  Json stats = {{"rank", rank}};
  addTotals(all, stats);
  stats["suppressed"] = suppressedToJson(suppressed, false);
  stats["repeats"] = repeatsToJson(repeats);
  stats["coverage"] = coverageToJson(lanes);
  stats["groups"] = groups;
  return dump(stats, -1);
}

}  // namespace checked_nccl
