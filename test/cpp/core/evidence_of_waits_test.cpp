// The sentences about ranks that are gone, late, or waiting for each other, and jobs that never
// form.

#include "core/diagnosis/diagnosis.hpp"
#include "core/diagnosis/overview.hpp"
#include "core/evidence.hpp"

namespace checked_nccl::test::evidence_of_waits {
namespace {

Call sum(std::int64_t size = 4) { return makeCall(Op::AllReduce, {size}); }
Call recvFrom(Rank peer, int tag = 0) { return makeCall(Op::Recv, {4}, 1, peer, tag); }

Call from(Origin origin, Call call) {
  call.site = makeSite(call.site->stack, std::move(origin));
  return call;
}

ThreadState& mainThread(Scene& scene) {
  scene.status(1).sample->threads = {{.main = true, .stack = {{"train.py", 3, "main"}}}};
  return scene.status(1).sample->threads.front();
}

TEST(StuckCall, AStatusTellsARunningCallAndAnUnknownPlaceFromTheRest) {
  const auto seen = [](void (*arrange)(Scene&, bool)) {
    return [=](bool given) {
      Scene scene(2);
      arrange(scene, given);
      Finding finding;
      for (const Activity& activity : overviewOf({scene.snapshot}).activities) {
        finding.rows.push_back(activity.row);
      }
      return finding;
    };
  };
  needs({"call_runs"}, seen([](Scene& s, bool given) {
          s.block(0, sum());
          s.make(given ? Ranks{1} : Ranks{}, sum());
        }));
  needs({"between_calls"}, seen([](Scene& s, bool given) {
          s.block(0, sum());
          mainThread(s).stack.resize(given ? 0 : 1);
        }));
}

TEST(StuckCall, ARankThatHasGoneWithItsHostIsNotSaidToHaveEnded) {
  const auto lost = [](Scene& scene, bool withHost) {
    scene.block(0, makeCall(Op::AllReduce, {4}));
    scene.snapshot.ranks[1] = {.presence = Presence::Died, .hostLost = withHost};
  };
  needs({"host_lost", "check_the_host"}, 2, lost);
  needs({"vanished", "read_the_log"}, 2, [&](Scene& scene, bool given) { lost(scene, !given); });
}

TEST(StuckCall, EachStateOfAnAbsentRankExcludesTheOthers) {
  struct State {
    std::vector<std::string_view> codes;
    void (*arrange)(Scene&);
  };
  const std::vector<State> states = {
      {{"not_there_yet"}, [](Scene&) {}},
      {{"busy"}, [](Scene& s) { mainThread(s); }},
      {{"holds_gil"},
       [](Scene& s) {
         mainThread(s);
         s.status(1).sample->holdsGil = true;
       }},
      {{"waits_for_input", "answer_the_prompt"},
       [](Scene& s) { mainThread(s).blockedOn = BlockedOn::Input; }},
      {{"waits_for_lock", "find_the_lock"},
       [](Scene& s) { mainThread(s).blockedOn = BlockedOn::FileLock; }},
      {{"waits_for_store", "set_the_key"},
       [](Scene& s) { mainThread(s).blockedOn = BlockedOn::Store; }},
      {{"frozen", "look_for_a_stop"}, [](Scene& s) { s.silence(1, Presence::Frozen); }},
      {{"unreachable", "check_the_host"}, [](Scene& s) { s.silence(1, Presence::Unreachable); }},
      {{"state_unknown"}, [](Scene& s) { s.silence(1, Presence::Unasked); }},
      {{"vanished", "read_the_log"}, [](Scene& s) { s.silence(1, Presence::Died); }},
      {{"raised", "fix_the_exception"},
       [](Scene& s) {
         s.leave(1);
         s.status(1).raised = Raised{"KeyError"};
       }},
      {{"aborted"},
       [](Scene& s) {
         s.leave(1);
         s.status(1).raised = Raised{.aborted = true};
       }},
      {{"exited"}, [](Scene& s) { s.leave(1); }},
      {{"destroyed"}, [](Scene& s) { s.lane(1).stage = LaneStatus::Stage::Closed; }},
      {{"waits_elsewhere"}, [](Scene& s) {
         s.block(1, sum(), Scene::kOther);
         s.status(1).waits[0].matched = true;
       }}};
  for (std::size_t i = 0; i < states.size(); ++i) {
    for (std::size_t other = 0; other < states.size(); ++other) {
      const auto arrange = [&](Scene& s, bool given) {
        s.make({0}, sum());
        states[given ? i : other].arrange(s);
      };
      for (const std::string_view code :
           other == i ? std::vector<std::string_view>{} : states[i].codes) {
        needs({code}, 2, arrange);
      }
      if (i == 1 && other > 2 && other + 1 < states.size()) {
        needs({"raise_the_timeout"}, 2, arrange);
      }
    }
  }
}

TEST(StuckCall, Timeouts) {
  const auto limited = [](Scene& s, bool bySetting) {
    s.make({0}, sum());
    s.spec().longestTimeout = std::chrono::seconds(9);
    s.spec().timeout = std::chrono::seconds(bySetting ? 9 : 2);
  };
  needs({"raise_the_setting"}, 2, limited);
  needs({"raise_the_timeout"}, 2, [&](Scene& s, bool given) { limited(s, !given); });
  needs({"call_is_slow"}, 2, [](Scene& s, bool allMadeIt) {
    s.make(allMadeIt ? Ranks{0, 1} : Ranks{0}, sum());
    s.pending.matched = allMadeIt;
  });
  needs({"nccl_connecting"}, 2, [](Scene& s, bool given) {
    s.make({0}, sum());
    s.status(1).connecting = given;
  });
  needs({"log_nccl", "nccls_words"}, 2, [](Scene& s, bool given) {
    s.make({0, 1}, sum());
    s.pending.matched = s.pending.broken = true;
    s.pending.linkLost = given;
    s.lane(0).linkLost = "closed by peer";
  });
  needs({"earlier_error"}, 2, [](Scene& s, bool given) {
    s.make({0}, sum());
    s.lane(1, Scene::kOther).failure = given ? render({}, 1) : nullptr;
  });
  needs({"open_call"}, 2, [](Scene& s, bool open) {
    s.make({0}, sum());
    s.make({1}, sum(), Scene::kOther);
    s.lane(1, Scene::kOther).finished = open ? 1 : 2;
  });
  needs({"gpu_held_up"}, 3, [](Scene& s, bool queued) {
    s.spec().members = {0, 1};
    static const Ranks kPair = {1, 2};
    s.snapshot.lanes[Scene::kOther] = &kPair;
    Call onGpu = sum();
    onGpu.onGpu = true;
    s.make({0, 1}, onGpu);
    s.pending.matched = true;
    if (queued) {
      s.launch(1, onGpu, Scene::kOther, 1);
      s.status(1).queue[0].matched = false;
    }
  });
  needs({"batch_at_one_end", "batch_both_ends"}, 2, [](Scene& s, bool oneEnd) {
    s.make({0}, recvFrom(1, kBatchTag));
    s.make({1}, makeCall(Op::Send, {4}, 1, 0, oneEnd ? 0 : kBatchTag));
  });
}

TEST(StuckCall, Departures) {
  const auto leaves = [](Scene& s, const Call& call, bool running) {
    s.make(running ? Ranks{0, 1} : Ranks{0}, call);
    s.pending.matched = running;
    s.leave(1);
  };
  needs({"same_number_of_calls"}, 2, [&](Scene& s, bool given) { leaves(s, sum(), !given); });
  needs({"left_early"}, 2, [&](Scene& s, bool given) { leaves(s, sum(), given); });
  needs({"one_recv_for_each_send"}, 2,
        [&](Scene& s, bool given) { leaves(s, given ? recvFrom(1) : sum(), false); });
  needs({"own_fault", "log_the_protocol"}, [](bool given) {
    Scene s(2);
    s.make({0}, sum());
    s.silence(1, Presence::Died);
    return given ? describeInternalError(0, "a message was lost") : findingIn(s);
  });
}

void cross(Scene& scene, const Call& own, const Call& other, Id lane = Scene::kOther) {
  scene.block(0, own);
  scene.block(1, other, lane);
}

TEST(StuckCall, CyclesOfCollectives) {
  needs({"alike_on_two_groups", "same_group"}, 2,
        [](Scene& s, bool alike) { cross(s, sum(), sum(alike ? 4 : 5)); });
  needs({"same_blocking_order"}, 2,
        [](Scene& s, bool unlike) { cross(s, sum(), sum(unlike ? 5 : 4)); });
  needs({"lacks_group", "make_every_group"}, 2, [](Scene& s, bool lacks) {
    cross(s, sum(), sum());
    s.status(0).lanes.resize(lacks ? 1 : 2);
  });
  needs({"held_for_all", "wait_later"}, 2, [](Scene& s, bool rooted) {
    cross(s, makeCall(rooted ? Op::Broadcast : Op::AllGather, {4}, 1, 0), sum());
  });
  needs({"same_device"}, 2, [](Scene& s, bool oneGroup) {
    Call onGpu = sum();
    onGpu.device = "cuda";
    cross(s, sum(), onGpu);
    s.lane(1, Scene::kOther).group = oneGroup ? Scene::kDefault : Scene::kOther;
  });
  needs({"cycle_unbroken"}, 2, [](Scene& s, bool hasThread) {
    cross(s, sum(), sum());
    s.status(1).sample->threads.resize(hasThread ? 1 : 0, {.id = 7});
  });
  const auto polls = [](Scene& s, bool given) {
    cross(s, sum(), sum());
    for (const Rank rank : {0, 1}) {
      s.status(rank).waits[0].manner = given ? Wait::Manner::Polled : Wait::Manner::Direct;
    }
  };
  needs({"polls"}, 2, polls);
  needs({"waits"}, 2, [&](Scene& s, bool given) { polls(s, !given); });
}

TEST(StuckCall, CyclesOnGpus) {
  const auto crossed = [](Scene& s, std::uint64_t secondStream, bool swapped = true) {
    s.launch(0, sum(), Scene::kDefault, 1);
    s.launch(0, sum(), Scene::kOther, secondStream);
    s.launch(1, sum(), swapped ? Scene::kOther : Scene::kDefault, 1);
    s.launch(1, sum(), swapped ? Scene::kDefault : Scene::kOther, secondStream);
    s.pending.matched = true;
  };
  needs({"crossed_on_stream"}, 2, [&](Scene& s, bool given) { crossed(s, given ? 1 : 2); });
  needs({"blocked_behind_gpu"}, 2, [&](Scene& s, bool given) { crossed(s, given ? 2 : 1); });
  needs({"gpu_waits"}, 2, [&](Scene& s, bool given) { crossed(s, 1, given); });
}

TEST(StuckCall, CyclesOfMessages) {
  const auto bothReceive = [](Scene& s, const Origin& origin, std::uint64_t before = 0) {
    cross(s, from(origin, recvFrom(1)), from(origin, recvFrom(0)), Scene::kDefault);
    s.lane(0).exchanges = {{.peer = 1, .recvs = before + 1}};
    s.lane(1).exchanges = {{.peer = 0, .sends = before, .recvs = 1}};
  };
  needs({"exchange_without_blocking"}, 2,
        [&](Scene& s, bool given) { bothReceive(s, {.nonBlocking = !given}); });
  needs({"exchange_without_blocking"}, 2,
        [&](Scene& s, bool given) { bothReceive(s, {}, given ? 0 : 3); });
  needs({"start_before_waiting"}, 2,
        [&](Scene& s, bool given) { bothReceive(s, {.nonBlocking = given}); });
  needs({"message_counts", "same_message_count"}, 2,
        [&](Scene& s, bool given) { bothReceive(s, {}, given ? 3 : 0); });
  needs({"same_schedule"}, 2, [&](Scene& s, bool given) {
    bothReceive(s, {.feature = given ? Feature::Pipeline : Feature::None}, 3);
  });
  needs({"same_message_count"}, 2, [](Scene& s, bool oneWaySoFar) {
    cross(s, makeCall(Op::Send, {4}, 1, 1), makeCall(Op::Send, {4}, 1, 0), Scene::kDefault);
    s.lane(0).open.push_back(s.lane(1).open.front());
    s.lane(1).open.push_back(s.lane(0).open.front());
    const std::uint64_t back = oneWaySoFar ? 0 : 3;
    s.lane(0).exchanges = {{.peer = 1, .sends = 4, .recvs = back}};
    s.lane(1).exchanges = {{.peer = 0, .sends = back + 1, .recvs = 3}};
  });
  needs({"same_tag"}, 2, [](Scene& s, bool sends) {
    cross(s, recvFrom(1, 5), sends ? makeCall(Op::Send, {4}, 1, 0, 6) : recvFrom(0, 6),
          Scene::kDefault);
    s.lane(0).open.push_back(s.lane(1).open.front());
  });
}

/// Each process is a rank and a world size.
Finding startup(const std::vector<std::pair<Rank, Rank>>& processes, bool hosted = false,
                Rank formed = 0) {
  std::vector<Arrival> arrived;
  for (const auto& [rank, size] : processes) {
    arrived.push_back({.process = {rank, "host", std::ssize(arrived)}, .worldSize = size});
  }
  Arrivals arrivals = countArrivals(arrived);
  arrivals.formed = formed;
  return diagnoseStartup(arrivals, {"init_process_group", hosted}).value_or(Finding{});
}

TEST(StuckCall, Startup) {
  needs({"waits_for_job", "not_come", "find_the_absent"},
        [](bool given) { return startup({{0, 2 + given}, {1, 2 + given}}); });
  needs({"claimed_twice", "own_rank"},
        [](bool given) { return startup({{0, 4}, {1, 4}, {given ? 1 : 2, 4}}); });
  needs({"same_world_size"}, [](bool given) { return startup({{0, 3}, {1, given ? 4 : 3}}); });
  needs({"hosts_store", "first_rank_waits"},
        [](bool hosted) { return startup({{1, 3}, {2, 3}}, hosted); });
  needs({"first_rank_waits"},
        [](bool onlyRank0) { return startup({{1, onlyRank0 ? 2 : 3}}, true); });
  needs({"formed_before", "one_too_many"},
        [](bool given) { return startup({{3, 4}}, true, given ? 3 : 0); });
  needs({"formed_before"}, [](bool alone) {
    return alone ? startup({{3, 4}}, true, 3) : startup({{1, 4}, {3, 4}}, true, 3);
  });
  const auto cutOff = [](Rank rank) {
    return describeUnreachableStore({rank}, unknownSite(), "head:29500", "refused");
  };
  needs({"connects", "connection_failed"},
        [&](bool given) { return given ? cutOff(1) : startup({{1, 2}}); });
  needs({"own_address"}, [&](bool first) { return cutOff(first ? 0 : 1); });
  needs({"reach_the_store"}, [&](bool other) { return cutOff(other ? 1 : 0); });
}

}  // namespace
}  // namespace checked_nccl::test::evidence_of_waits
