"""A call that is launched later acts as if it had been launched at once."""

import pytest

QUICK_EXIT = True

# Rank 0 makes each call, and meddles with its tensors, before rank 1 has come.
EARLY = """
    rank, world = start()
    side = dist.new_group(backend="gloo")

    def made(*sizes):
        return [torch.arange(float(size)) + 10 * rank + 100 * n for n, size in enumerate(sizes)]

    def rooted(tensors):
        return list(tensors) if rank == 0 else None

    def outcome(sizes, call, meddle):
        tensors = made(*sizes)
        memory = [tensor.data for tensor in tensors]
        if rank == 1:
            dist.barrier(side)
        work = call(*tensors)
        if rank == 0:
            meddle(*tensors)
            dist.barrier(side)
        work.wait()
        return [own.tolist() for own in memory]

    later = {"async_op": True}
    CALLS = {
        "all_reduce": ([2], lambda a: dist.all_reduce(a, **later)),
        "coalesced": ([2, 3], lambda *all: dist.group.WORLD.allreduce_coalesced(list(all))),
        "broadcast": ([2], lambda a: dist.broadcast(a, 0, **later)),
        "broadcast to": ([2], lambda a: dist.broadcast(a, 1, **later)),
        "reduce": ([2], lambda a: dist.reduce(a, 0, **later)),
        "all_gather": ([2] * 3, lambda a, *to: dist.all_gather(list(to), a, **later)),
        "into_tensor": ([2, 4], lambda a, to: dist.all_gather_into_tensor(to, a, **later)),
        "gather": ([2] * 3, lambda a, *to: dist.gather(a, rooted(to), 0, **later)),
        "scatter": ([2] * 3, lambda to, *all: dist.scatter(to, rooted(all), 0, **later)),
        "reduce_scatter": ([2] * 3, lambda to, *all: dist.reduce_scatter(to, list(all), **later)),
        "from_tensor": ([2, 4], lambda to, a: dist.reduce_scatter_tensor(to, a, **later)),
        "all_to_all": ([4, 4], lambda to, a: dist.all_to_all_single(to, a, **later)),
        "isend": ([2], lambda a: (dist.irecv if rank else dist.isend)(a, 1 - rank)),
        "irecv": ([2], lambda a: (dist.isend if rank else dist.irecv)(a, 1 - rank)),
        "any source": ([2], lambda a: dist.isend(a, 0) if rank else dist.irecv(a)),
    }
"""


@pytest.mark.parametrize("values", ["0", pytest.param("1", marks=pytest.mark.full_only)])
def test_a_call_keeps_its_memory_when_its_tensors_are_rebound(run, values):
    """Gloo's threads read `tensor.data` soon after the call, so the oracle does not meddle."""
    program = """
    def rebind(*tensors):
        for tensor in tensors:
            tensor.data = torch.full((1,), -1.0)

    for name, (sizes, call) in CALLS.items():
        got = outcome(sizes, call, rebind)
        checked, dist.group.WORLD = dist.group.WORLD, dist.new_group(backend="gloo")
        expected = outcome(sizes, call, lambda *_: None)
        dist.group.WORLD = checked
        assert got == expected, name
    finish()
    """
    run(EARLY + program, CHECKED_NCCL_VALUES=values).assert_clean()


@pytest.mark.parametrize("values", ["0", pytest.param("1", marks=pytest.mark.full_only)])
def test_inputs_that_gloo_copies_in_the_call_may_be_reused(on_both, values):
    program = """
    def reuse(to, *inputs):
        for tensor in inputs:
            tensor.fill_(-1)

    for name, sums in [("reduce_scatter", [210, 410]), ("from_tensor", [210, 214])]:
        assert outcome(*CALLS[name], reuse)[0] == [sums[rank], sums[rank] + 2], name
    finish()
    """
    on_both(EARLY + program, CHECKED_NCCL_VALUES=values)


def test_a_work_answers_as_gloos_does(run):
    program = """
    def same(value, tensors):
        if isinstance(value, list):
            return [same(item, tensors) for item in value]
        return value.tolist(), [value is tensor for tensor in tensors]

    def answers(sizes, call):
        tensors = made(*sizes)
        time.sleep(0.02 * rank)
        work = call(*tensors)
        questions = {
            "wait": lambda: work.wait(timedelta(seconds=30)),
            "is_completed": work.is_completed,
            "is_success": work.is_success,
            "exception": work.exception,
            "source_rank": work._source_rank,
            "op_type": work._get_op_type,
            "synchronize": work.synchronize,
            "result": lambda: same(work.result(), tensors),
            "future": lambda: same(work.get_future().wait(), tensors),
            "future_result": lambda: work.get_future_result().wait(),
        }
        given = {}
        for question, ask in questions.items():
            try:
                given[question] = ask()
            except (RuntimeError, TypeError):
                pass
        return given

    checked, plain = dist.group.WORLD, dist.new_group(backend="gloo")
    for name, (sizes, call) in CALLS.items():
        got = answers(sizes, call)
        dist.group.WORLD = plain
        expected = answers(sizes, call)
        dist.group.WORLD = checked
        assert expected["wait"]
        if name in ("coalesced", "reduce_scatter", "from_tensor"):
            # Gloo gives these another op's type, and never says that a reduce_scatter has ended.
            expected |= {"op_type": got["op_type"], "is_completed": True}
        for question, answer in expected.items():
            assert got.get(question) == answer, (name, question, got.get(question), answer)
    finish()
    """
    run(EARLY + program).assert_clean()


def test_a_recv_that_names_its_sender_goes_before_one_from_any_source(on_both, hosts):
    program = """
        rank, world = start()
        if rank == 0:
            anyone, named = torch.zeros(1), torch.zeros(2)
            works = [dist.irecv(anyone), dist.irecv(named, 1)]
        dist.barrier()
        if rank == 1:
            dist.send(torch.ones(2), 0)
        dist.barrier()
        if rank == 2:
            dist.send(torch.full((1,), 2.0), 0)
        if rank == 0:
            assert all(work.wait() for work in works)
            assert (anyone.tolist(), named.tolist(), works[0]._source_rank()) == ([2], [1, 1], 2)
        finish()
    """
    on_both(program, 3, hosts=hosts)


def test_a_lazily_connected_group_is_made_without_waiting(on_both):
    program = """
        rank, world = start()
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        group = dist.new_group()
        if rank == 0:
            dist.send(torch.ones(1), 1)
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        assert total.item() == 2
        finish()
    """
    on_both(program, TORCH_GLOO_LAZY_INIT="1")


def test_lazily_connected_groups_are_still_compared(run):
    program = """
        rank, world = start()
        group = dist.new_group([0, 1] if rank == 0 else [0, 1, 2])
        dist.all_reduce(torch.ones(1), group=group)
        wrong_result_used()
    """
    job = run(program, 3, TORCH_GLOO_LAZY_INIT="1")
    assert {report["kind"] for report in job.reports} == {"mismatch"}, str(job)
    assert "members" in job.reports[0]["text"]
    assert not any("WRONG-RESULT-USED" in output for output in job.outputs)


def test_a_rooted_call_says_why_it_waits_and_its_help_works(run, on_both):
    program = """
        rank, world = start()
        value = torch.full((1,), float(rank))
        if rank == 2:
            dist.recv(torch.zeros(1), 1)  # blame
        work = dist.broadcast(value, 0, async_op={})  # blame
        if rank == 1:
            dist.send(torch.ones(1), 2)
        assert (work is None or work.wait()) and value.item() == 0
        finish()
    """
    run(program.format(False), 3).report("deadlock", [], ["plain Gloo may", "async_op=True"])
    on_both(program.format(True), 3)
