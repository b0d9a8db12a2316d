// The sentences about calls that differ, and about why they do.

#include "core/evidence.hpp"

namespace checked_nccl::test::evidence_of_calls {
namespace {

Call sum(int line = 1, std::int64_t size = 4) { return makeCall(Op::AllReduce, {size}, line); }

template <typename Change>
Call with(Call call, Change change) {
  change(call);
  return call;
}

constexpr const char* kProgram = R"(for batch in loader:
    model(batch).backward()
    if rank == 0:
        extra()
    else:
        other()
    if step % 9:
        rare()
    always()
after()
for batch in loader:
    model(batch).backward()
    if bad: continue
after()
for name, value in metrics.items():
    reduce(value)
)";

Call at(int line, Op op = Op::AllReduce, Feature feature = Feature::None) {
  Call call = makeCall(op, {4});
  call.site = makeSite({{"/src/train.py", line, "main", false, ControlFlow(kProgram).around(line)}},
                       {.feature = feature});
  return call;
}

Call byDdp(int line, const char* phase = "backward") {
  return with(at(line), [&](Call& call) { call.purpose = {"DDP model Net", "Net", phase}; });
}

/// Rank 0 is in DDP's call of step 3. Returns rank 1's model, which has made two whole steps.
ModelState& train(Scene& scene, int line = 2) {
  scene.make({0}, byDdp(line));
  scene.status(0).models = {{.name = "Net", .group = Scene::kDefault, .forwards = 3, .steps = 3}};
  scene.status(1).models = {{.name = "Net", .group = Scene::kDefault, .forwards = 2, .steps = 2}};
  return scene.status(1).models.front();
}

TEST(StuckCall, AdviceOnAnArgumentNeedsOneLine) {
  const std::vector<std::pair<const char*, void (*)(Call&)>> changes = {
      {"same_shape", [](Call& c) { c.tensors[0].shape = {5}; }},
      {"same_dtype", [](Call& c) { c.tensors[0].dtype = "int32"; }},
      {"same_list", [](Call& c) { c.tensors.push_back(c.tensors[0]); }},
      {"same_sparsity", [](Call& c) { c.tensors[0].sparseDims = 1; }},
      {"same_layout", [](Call& c) { c.tensors[0].order = {1, 0}; }},
      {"same_reduction", [](Call& c) { c.reduction.name = "MAX"; }},
      {"same_config", [](Call& c) { c.config = "max_ctas=4"; }},
      {"same_root", [](Call& c) { c.peer = 1; }}};
  for (const auto& entry : changes) {
    const auto differ = [&](Scene& s, bool oneLine) {
      s.make({0}, sum());
      s.make({1}, with(sum(oneLine ? 1 : 2), entry.second));
    };
    needs({entry.first}, 2, differ);
    needs({"symptom", "same_order"}, 2, [&](Scene& s, bool given) { differ(s, !given); });
  }
  needs({"same_shape"}, 2, [](Scene& s, bool usersTensor) {
    for (const Rank rank : {0, 1}) {
      s.make({rank}, with(sum(1, 4 + rank),
                          [&](Call& c) { c.purpose.text = usersTensor ? "" : "FSDP module"; }));
    }
  });
  needs({"same_shape"}, 2, [](Scene& s, bool rooted) {
    for (const Rank rank : {0, 1}) {
      s.make({rank}, makeCall(rooted ? Op::Broadcast : Op::AllGather, {4 + rank}, 1 + rank, 0));
    }
  });
  needs({"symptom"}, 3, [](Scene& s, bool aloneAtItsLine) {
    s.make({0}, sum(1));
    s.make({1}, sum(aloneAtItsLine ? 1 : 2));
    s.make({2}, sum(2, 5));
  });
  needs({"same_tensor_order"}, 2, [](Scene& s, bool given) {  // Else it is a short last batch.
    s.make({0, 1}, sum(1, given ? 5 : 4));
    s.make({0, 1}, sum());
    s.make({0}, sum());
    s.make({1}, sum(1, 5));
  });
}

TEST(StuckCall, AdviceThatHoldsAtAnyLineNeedsItsField) {
  const auto differs = [](std::initializer_list<std::string_view> codes, void (*change)(Call&)) {
    needs(codes, 2, [&](Scene& s, bool given) {
      s.make({0}, sum());
      s.make({1}, given ? with(sum(2), change) : sum(2, 5));
    });
  };
  differs({"same_label"}, [](Call& c) { c.options.label = "loss"; });
  differs({"same_members"}, [](Call& c) { c.creation.members = {1}; });
  differs({"same_model", "first_difference"},
          [](Call& c) { c.options.parameters = {{"w", "[1]"}}; });
  differs({"same_form", "nccl_form"}, [](Call& c) { c.form.piecewise = true; });
  differs({"flaw", "make_contiguous"}, [](Call& c) { c.argumentError.why = "it has gaps"; });
  differs({"correct_the_arguments"},
          [](Call& c) { c.argumentError = {.why = "short", .malformed = true}; });
  differs({"gpu_for_each_rank"}, [](Call& c) { c.argumentError = {"one GPU", "Take two."}; });
  differs({"unreduced"}, [](Call& c) { c = {.op = Op::Unreduced, .argumentError = {"step 1"}}; });
}

TEST(StuckCall, OtherMismatches) {
  needs({"call_unknown"}, 3, [](Scene& s, bool absent) {
    s.make(absent ? Ranks{0} : Ranks{0, 2}, sum());
    s.make({1}, sum(1, 5));
  });
  needs({"part_differs", "exchange_sizes"}, 2, [](Scene& s, bool given) {
    const TensorSpec part{"float32", {2}};
    Call call{.op = Op::AllToAll, .form = {.sends = {part, part}, .recvs = {part, part}}};
    s.make({0}, call);
    call.form.sends[0].shape = {given ? 3 : 2};
    s.make({1}, call);
  });
  needs({"other_members"}, 2, [](Scene& s, bool listed) {
    s.make({0}, {.op = Op::SplitGroup, .creation = {.child = listed ? Ranks{0, 1} : Ranks{0}}});
    s.make({1}, {.op = Op::SplitGroup, .creation = {.child = {1}}});
  });
  needs({"backend_said"}, 2, [](Scene& s, bool given) {
    s.make({0, 1}, sum());
    s.pending.matched = true;
    s.lane(1).refusals = {{given ? 1U : 2U, "no such dtype"}};
  });
  needs({"split_needs_parent"}, 2, [](Scene& s, bool onNccl) {
    s.make({0}, {.op = Op::SplitGroup, .device = onNccl ? "cuda" : ""});
    s.make({1}, sum());
  });
  needs({"fit_the_buffer"}, [](bool differs) {
    const CallPtr send = shared(with(makeCall(Op::Send, {4}), [&](Call& c) {
      c.argumentError.why = differs ? "" : "it has gaps";
    }));
    return differs ? describeP2pMismatch({}, 0, {1, send, 0, shared(makeCall(Op::Recv, {5}))})
                   : *describeInvalidP2p(1, send);
  });
  needs({"group_members"}, [](bool subgroup) {
    Scene s(2);
    s.make({0}, sum());
    Finding finding;
    addMembers(s.stuck(), subgroup ? 3 : 2, finding);
    return finding;
  });
}

TEST(StuckCall, LookAlikes) {
  const auto meet = [](const char* name, bool warning) {
    Scene s(2);
    s.make({0}, with(sum(1), [](Call& c) { c.purpose.value.logged = "loss"; }));
    s.make({1}, with(sum(2), [&](Call& c) { c.purpose.value.logged = name; }));
    return diagnoseSites(s.stuck(), warning)->finding;
  };
  needs({"same_names"}, [&](bool given) { return meet(given ? "tokens" : "loss", true); });
  needs({"same_line", "both_lines_known"},
        [&](bool given) { return meet(given ? "loss" : "tokens", true); });
  needs({"both_lines_known"}, [&](bool given) { return meet("loss", given); });
}

TEST(StuckCall, History) {
  const auto through = [](int line) {
    return with(sum(), [&](Call& c) {
      c.site = makeSite({{"/site-packages/a/b.py", line, "fit", true}, {"train.py", 1, "main"}});
    });
  };
  const auto fault = [](Scene& s) {
    s.make({0}, sum(8));
    s.make({1}, sum(9, 5));
  };
  needs({"last_together"}, 2, [&](Scene& s, bool given) {
    s.make({0}, through(1));
    s.make({1}, through(given ? 1 : 2));
    fault(s);
  });
  needs({"parted"}, 2, [&](Scene& s, bool given) {
    s.make({0}, through(1));
    s.make({1}, through(given ? 2 : 1));
    fault(s);
  });
  needs({"still_apart"}, 2, [&](Scene& s, bool byDesignAtFirst) {
    for (const Rank rank : {0, 1}) {
      s.make({rank}, makeCall(byDesignAtFirst ? Op::Barrier : Op::AllGather, {}, 1 + rank));
      s.make({rank}, sum(3 + rank));
    }
    fault(s);
  });
  needs({"apart_earlier"}, 2, [&](Scene& s, bool metSince) {
    s.make({0}, sum(1));
    s.make({1}, sum(2));
    s.make({0}, sum(3));
    s.make({1}, sum(metSince ? 3 : 4));
    s.lane(0).divergences = {{.at = s.lane(0).calls.front(), .end = metSince ? 2U : 0U}};
    fault(s);
  });
  needs({"turn_unknown"}, 2, [](Scene& s, bool repeats) {
    s.make({0, 1}, sum(1));
    s.make({0}, sum(repeats ? 1 : 2));
    s.leave(1);
  });
}

TEST(StuckCall, AnOddCall) {
  const auto shifted = [](Scene& s, const Ranks& makers, const Ranks& others, int resumesAt = 20) {
    s.make(makers, sum(10));
    s.make(others, sum(20));
    s.make(makers, sum(resumesAt));
    s.make(others, sum(30, 5));
  };
  needs({"skipped_call"}, 3,
        [&](Scene& s, bool linesUp) { shifted(s, {0, 1}, {2}, linesUp ? 20 : 21); });
  needs({"extra_call"}, 3,
        [&](Scene& s, bool few) { few ? shifted(s, {2}, {0, 1}) : shifted(s, {0, 1}, {2}); });
  needs({"skipped_call"}, 2, [](Scene& s, bool inRoutine) {
    for (const int line : {10, 20, 30}) {
      s.make({0, 1}, sum(line));
    }
    s.make({0, 1}, sum(10));
    s.make({0}, sum(20));
    s.make({1}, sum(inRoutine ? 30 : 40, 5));
  });
}

TEST(StuckCall, ABranch) {
  needs({"in_branch", "branch_for_all"}, 2, [](Scene& s, bool given) {
    s.make({0}, at(given ? 4 : 9, Op::Barrier));
    s.make({1}, at(2));
  });
  needs({"in_branch"}, 2, [](Scene& s, bool stillInTheLoop) {
    s.make({0}, at(8, Op::Barrier));
    s.make({1}, at(stillInTheLoop ? 9 : 10));
  });
  needs({"branch_for_all"}, 2, [](Scene& s, bool isNew) {
    s.make({0, 1}, at(isNew ? 9 : 4));
    s.make({0}, at(4));
    s.leave(1);
  });
  needs({"same_in_each_branch"}, 2, [](Scene& s, bool both) {
    s.make({0}, at(4, Op::Barrier));
    s.make({1}, at(both ? 6 : 9));
  });
  needs({"feature_needs_all"}, 2, [](Scene& s, bool alone) {
    s.make({0}, at(9, Op::AllGather, Feature::Save));
    s.make({1}, at(2, Op::AllReduce, alone ? Feature::None : Feature::Save));
  });
  needs({"feature_needs_all"}, 2, [](Scene& s, bool othersInNoBranch) {
    s.make({0}, at(9, Op::AllGather, Feature::DTensor));
    s.make({1}, at(othersInNoBranch ? 2 : 4));
  });
}

TEST(StuckCall, Threads) {
  const auto on = [](const char* thread, Call call) {
    call.thread = thread;
    return call;
  };
  needs({"group_for_thread"}, 2, [&](Scene& s, bool usesTwo) {
    s.make({0}, on("", sum()));
    s.make({1}, on(usesTwo ? "" : "worker", sum()));
    s.make({0}, on("", sum(2)));
    s.make({1}, on("worker", sum(3, 5)));
  });
  needs({"group_for_thread"}, 2, [&](Scene& s, bool otherLine) {
    s.make({0, 1}, on("pool_0", sum()));
    s.make({0}, on("pool_0", sum(2)));
    s.make({1}, on("pool_1", sum(otherLine ? 3 : 2, 5)));
  });
  needs({"group_for_async_save"}, 2, [&](Scene& s, bool inBackground) {
    s.make({0}, on("", sum()));
    s.make({1}, on(inBackground ? "saver" : "", at(9, Op::AllGather, Feature::AsyncSave)));
  });
}

TEST(StuckCall, CountsOfPassesNeedThePlaceOfTheRank) {
  needs({"uneven_batches", "pass_counts"}, 2, [](Scene& s, bool afterTheLoop) {
    train(s);
    s.make({1}, at(afterTheLoop ? 10 : 9, Op::Barrier));
  });
  needs({"uneven_batches"}, 2, [](Scene& s, bool inNoOtherLoop) {
    train(s);
    s.make({1}, at(inNoOtherLoop ? 10 : 16, Op::Barrier));
  });
  const auto afterLoop = [](Scene& s, bool hasEscape) {
    train(s, hasEscape ? 12 : 2);
    s.make({1}, at(hasEscape ? 14 : 10, Op::Barrier));
  };
  needs({"fewer_passes"}, 2, afterLoop);
  needs({"uneven_batches"}, 2, [&](Scene& s, bool given) { afterLoop(s, !given); });
  needs({"uneven_batches", "pass_counts"}, 2, [](Scene& s, bool left) {
    train(s);
    left ? s.leave(1) : void();
  });
  needs({"dropped_step"}, 2, [](Scene& s, bool pastItsBackward) {
    ModelState& model = train(s, pastItsBackward ? 2 : 9);
    model.forwards = 3;
    model.armed = true;
    s.make({1}, at(8, Op::Barrier));
  });
  needs({"leave_no_sync_together"}, 2, [](Scene& s, bool atTheSameBatch) {
    ModelState& model = train(s);
    model.forwards = atTheSameBatch ? 3 : 2;
    model.unsynced = 1;
    model.inNoSync = true;
    s.make({1}, at(9, Op::Barrier));
  });
  needs({"evaluate_the_module"}, 2, [](Scene& s, bool inItsForward) {
    train(s).evaluating = true;
    s.make({1},
           with(inItsForward ? byDdp(4, "forward") : at(4), [](Call& c) { c.op = Op::Broadcast; }));
  });
  const auto evaluate = [](Scene& s, const Call& where) {
    s.make({1}, with(byDdp(1, "forward"), [&](Call& c) {
             c.op = Op::Broadcast;
             c.site = where.site;
           }));
  };
  needs({"evaluate_the_module"}, 2, [&](Scene& s, bool insideTheLoop) {
    train(s).evaluating = true;
    evaluate(s, at(insideTheLoop ? 8 : 10));
  });
  needs({"evaluate_the_module"}, 2, [&](Scene& s, bool asManyPasses) {
    const auto inLibrary = [](int line) {
      return with(byDdp(2), [&](Call& c) {
        c.site = makeSite({{"/site-packages/trainer/loops.py", line, "fit", true}});
      });
    };
    s.make({0}, inLibrary(20));
    evaluate(s, inLibrary(30));
    for (const Rank rank : {0, 1}) {
      const std::uint64_t passes = rank == 0 || asManyPasses ? 3 : 2;
      s.status(rank).models = {{.name = "Net",
                                .group = Scene::kDefault,
                                .forwards = passes,
                                .steps = passes,
                                .evaluating = rank == 1}};
    }
  });
}

TEST(StuckCall, ParametersNeedACallThatWaitsForThem) {
  for (const auto list : {&ModelState::unused, &ModelState::twice}) {
    const auto arrange = [&](Scene& s, bool given) {
      s.make({0}, given ? byDdp(2) : at(2));
      s.status(1).models = {{.name = "Net", .group = Scene::kDefault}};
      s.status(1).models[0].*list = {"head.bias"};
    };
    list == &ModelState::unused
        ? needs({"no_gradient", "use_every_parameter"}, 2, arrange)
        : needs({"ready_twice", "one_forward_for_each_backward"}, 2, arrange);
  }
  needs({"no_gradient"}, 2, [](Scene& s, bool sameGroup) {
    s.make({0}, byDdp(2));
    s.status(1).models = {{.name = "Net",
                           .group = sameGroup ? Scene::kDefault : Scene::kOther,
                           .unused = {"head.bias"}}};
  });
}

}  // namespace
}  // namespace checked_nccl::test::evidence_of_calls
