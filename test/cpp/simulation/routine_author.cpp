#include "simulation/routine_author.hpp"

#include <numeric>

#include "calls.hpp"
#include "core/base/ranks.hpp"

namespace checked_nccl::test {

using namespace std::chrono_literals;

RoutineAuthor::RoutineAuthor(std::uint64_t seed) : random_(seed) {
  const std::size_t size = 2 + below(below(100) == 0 ? 18 : 3);  // Beyond nine, trees have relays.
  const std::size_t hosts = 1 + below(size) + below(size);
  Ranks all(size);
  std::iota(all.begin(), all.end(), 0);
  for (std::size_t rank = 0; rank < size; ++rank) {
    scenario.hosts.push_back(rank % hosts);
  }
  // The last group is for the word that a rank waits for before it makes a call.
  scenario.groups = {{all, below(3) != 0}, {all, below(3) != 0}, {all, false}};
  std::ranges::shuffle(scenario.groups[1].members, random_);
  scenario.programs.resize(size);
  scenario.timeout = 60s;
  scenario.longestDelay = std::array<Time, 3>{100us, 5ms, 60ms}.at(below(3));
  scenario.policy = LaunchPolicy::Predict;
  scenario.throughWire = below(50) == 0;
  scenario.echoes = below(2) == 0;
  scenario.eagerSends = below(2) == 0;
  scenario.checksMessages = true;

  std::vector<Item> routine(1 + below(4));
  std::ranges::generate(routine, [&] { return anyItem(); });
  const bool fillsBatches = below(200) == 0;
  const std::size_t length = routine.size() * (fillsBatches ? 300 + below(300) : 2 + below(5));
  const std::size_t departure = below(3) == 0 ? length : length - 1 - below(routine.size());
  const std::size_t death = below(5) == 0 ? below(length) : length;
  for (std::size_t place = 0; place < length; ++place) {
    const Item& item = routine[place % routine.size()];
    if (place == death) {
      dying = anyRank();
      programOf(*dying).push_back(
          {.type = Step::Type::DieLater,
           .duration = std::chrono::microseconds(below(below(2) == 0 ? 1000 : 1'500'000))});
    }
    if (place == departure) {
      writeDeparture(item);
      continue;
    }
    switch (below(fillsBatches ? 1000 : 40)) {
      case 0:
        delay(anyRank());
        [[fallthrough]];
      case 1:
        write(anyItem());
        break;
      case 2:
        programOf(anyRank()).push_back({Step::Type::WaitAll});
        break;
      case 3:
        writeDependent(below(2) == 0 ? item : anyItem());
        break;
      case 4:
        writeUnchecked(item);
        continue;
      default:
        break;
    }
    write(item);
  }
  for (std::vector<Step>& program : scenario.programs) {
    program.push_back({Step::Type::WaitAll});
  }
}

RoutineAuthor::Item RoutineAuthor::anyItem() {
  constexpr std::array kOps = {Op::AllReduce, Op::AllReduce, Op::Broadcast, Op::AllToAllSingle,
                               Op::Send};
  Item item{kOps.at(below(kOps.size())),
            below(4) / 3,
            static_cast<std::int64_t>(1 + below(3)),
            anyRank(),
            anyRank(),
            below(2) == 0};
  if (item.op == Op::Send && (item.from == item.to || !scenario.groups[item.group].onGpu)) {
    item.op = Op::AllReduce;
  }
  return item;
}

Call RoutineAuthor::callOf(const Item& item, Rank rank) {
  if (item.op == Op::Send) {
    return rank == item.from ? makeCall(Op::Send, {item.size}, 1, item.to)
                             : makeCall(Op::Recv, {item.size}, 1, item.from);
  }
  Call call = makeCall(item.op, {item.size}, 1, item.op == Op::Broadcast ? item.from : kAnyRank);
  if (item.op == Op::AllToAllSingle) {  // Only one pair's part has the item's size.
    const auto part = [&](Rank from, Rank to) {
      return TensorSpec{"float32", {from == item.from && to == item.to ? item.size : 1}};
    };
    call.tensors.clear();
    for (const Rank peer : scenario.groups[item.group].members) {
      call.form.sends.push_back(part(rank, peer));
      call.form.recvs.push_back(part(peer, rank));
    }
  }
  return call;
}

void RoutineAuthor::add(const Item& item, Rank rank, Call call) {
  if (item.op == Op::Send && rank != item.from && rank != item.to) {
    return;
  }
  call.onGpu = scenario.groups[item.group].onGpu;
  call.device = call.onGpu ? "cuda" : "cpu";
  call.mayRunAhead = true;
  call.bytes = call.tensors.empty() ? 0 : static_cast<std::uint64_t>(call.tensors.front().numel());
  programOf(rank).push_back(
      {.group = item.group, .call = shared(std::move(call)), .blocking = item.blocking});
}

void RoutineAuthor::write(const Item& item) {
  for (const Rank rank : scenario.groups[0].members) {
    add(item, rank, callOf(item, rank));
  }
}

/// One rank marks its call as unchecked. On the CPU, whose model runs anything, it also differs.
void RoutineAuthor::writeUnchecked(const Item& item) {
  const Rank odd = item.op == Op::Send ? item.to : anyRank();
  for (const Rank rank : scenario.groups[0].members) {
    Item own = item;
    own.size += rank == odd && !scenario.groups[item.group].onGpu ? 1 : 0;
    Call call = callOf(own, rank);
    call.options.unchecked = rank == odd;
    add(item, rank, std::move(call));
  }
}

/// One rank makes the call only once another has gone on from it.
void RoutineAuthor::writeDependent(Item item) {
  if (item.op == Op::Send || item.from == item.to) {
    return;
  }
  item.blocking = false;
  const int tag = static_cast<int>(programOf(item.from).size()) + 1;
  programOf(item.to).push_back(
      {.group = 2, .call = shared(makeCall(Op::Recv, {1}, 2, item.from, tag))});
  write(item);
  programOf(item.from).push_back(
      {.group = 2, .call = shared(makeCall(Op::Send, {1}, 2, item.to, tag))});
}

/// One or two ranks each make a call of their own, before, after or between the others.
void RoutineAuthor::writeDeparture(const Item& item) {
  Item first = item;
  if (item.op == Op::Send || item.op == Op::AllToAllSingle) {
    departers = {below(2) == 0 ? item.from : item.to};
    first.to =
        item.from == item.to ? (item.to + 1) % static_cast<Rank>(scenario.hosts.size()) : item.to;
  } else {
    departers = sorted({anyRank(), anyRank()});
  }
  for (const Rank rank : scenario.groups[0].members) {
    if (below(3) == 0) {
      delay(rank);
    }
    Item own = first;
    own.size = 4 + rank;
    add(item, rank, callOf(contains(departers, rank) ? own : item, rank));
  }
}

void RoutineAuthor::delay(Rank rank) {
  // Often just as long as a gate's timeout, so that the rank comes while it is launching unagreed.
  const Time duration = below(2) == 0 ? Time(1s + std::chrono::microseconds(below(2000)))
                                      : Time(std::chrono::milliseconds(below(2500)));
  programOf(rank).push_back({.type = Step::Type::Sleep, .duration = duration});
}

}  // namespace checked_nccl::test
