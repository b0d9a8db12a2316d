"""A correct program gets the same bits, and the same local errors, as on plain Gloo."""

import json
import time
from datetime import timedelta

import odd_calls
import pytest
import torch
import torch.distributed as dist
from jobs import HERE
from torch.distributed import _functional_collectives as functional

import checked_nccl

QUICK_EXIT = True


@pytest.mark.parametrize(
    "policy",
    [
        "defer",
        *(pytest.param(p, marks=pytest.mark.full_only) for p in ("gate", "watch", "predict")),
    ],
)
def test_random_collectives_give_the_bits_of_plain_gloo(run, hosts, policy):
    run(HERE / "random_calls.py", 3, hosts=hosts, CHECKED_NCCL_LAUNCH=policy).assert_clean()


def test_small_messages_arrive_though_ticks_move_their_waits_to_a_worker(run):
    source = """
        rank, _ = start()
        count = torch.zeros(4)
        for step in range(3000):  # For some tens of ticks.
            if step % 2 == rank:
                dist.send(count + 1, 1 - rank)
                count += 1
            else:
                dist.recv(count, 1 - rank)
            assert count.tolist() == [step + 1] * 4
        finish()
    """
    for backend in ("gloo", "checked_nccl"):
        run(source, BACKEND=backend).assert_clean()


def test_views_are_stopped_exactly_where_gloo_misreads_them(run):
    job = run("""
        import json, odd_calls
        rank, world = start()
        judge = dist.new_group(backend="gloo")
        default = dist.group.WORLD

        def outcome(call, backend):
            dist.group.WORLD = group = dist.new_group(backend=backend)
            try:
                own = "right" if odd_calls.right(call(rank)) else "wrong"
            except checked_nccl.CollectiveError:
                own = "stopped"
            except (RuntimeError, ValueError):
                own = "refused"
            dist.group.WORLD = default
            both = [None] * world
            dist.all_gather_object(both, own, group=judge)
            dist.destroy_process_group(group)
            return max(both)

        seen = {
            name: [outcome(call, backend) for backend in ("gloo", "checked_nccl")]
            for name, call in odd_calls.VIEWS.items()
        }
        json.dump(seen, open(f"seen{rank}.json", "w"))
        finish()
    """)
    assert job.codes == [0, 0], str(job)
    seen = json.loads((job.folder / "seen0.json").read_text())
    assert set(seen) == set(odd_calls.VIEWS)
    assert {tuple(pair) for pair in seen.values()} == {
        ("right", "right"),
        ("wrong", "stopped"),
        ("refused", "refused"),
    }, seen


@pytest.mark.checked_ranks(2)
def test_malformed_arguments_raise_locally_and_take_no_number():
    rank, world = dist.get_rank(), dist.get_world_size()
    accepted = {"all_reduce-two", "into_tensor-empty", "reduce_scatter-uneven", "single-flat"}
    # Gloo finds these out only while it runs the operation, on every rank alike.
    late = {"all_reduce-int16", "all_reduce-float-band", "all_reduce-int-avg"}
    for name, call in odd_calls.ARGUMENTS.items():
        if name in accepted:
            call(rank)
        elif rank == 0 or name in late:
            with pytest.raises((RuntimeError, ValueError)) as caught:
                call(rank)
            assert not isinstance(caught.value, checked_nccl.CollectiveError), name
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total.item() == world, name


@pytest.mark.checked_ranks(2)
def test_differences_that_cannot_change_the_result_are_accepted():
    rank = dist.get_rank()
    for shapes in [([], [1]), ([4], [4, 1]), ([1, 4], [4, 1]), ([6], [2, 3]), ([0], [0, 3])]:
        value = torch.ones(shapes[rank])
        dist.all_reduce(value)
        assert value.eq(2).all()

    value = torch.ones(3)
    dist.all_reduce_coalesced([value]) if rank else dist.all_reduce(value)
    assert value.eq(2).all()

    whole, mine = torch.zeros(4), torch.full((2,), rank + 1.0)
    if rank:
        dist.all_gather_into_tensor(whole, mine)
    else:
        dist.all_gather(list(whole.chunk(2)), mine)
    assert whole.tolist() == [1, 1, 2, 2]


def test_one_rank_runs_thousands_of_calls_ahead(run, hosts):
    run(
        """
        rank, world = start()
        side = dist.new_group(backend="gloo")
        if rank != 1:
            dist.barrier(side)
        values = [torch.full((2,), float(i)) for i in range(3000)]
        works = [dist.all_reduce(value, async_op=True) for value in values]
        if rank == 1:
            dist.barrier(side)
        for i, (work, value) in enumerate(zip(works, values)):
            work.wait()
            assert value.eq(world * i).all()
        finish()
        """,
        3,
        hosts=hosts,
    ).assert_clean()


@pytest.mark.checked_ranks(2)
def test_work_behaves_as_gloos_does():
    rank = dist.get_rank()
    side = dist.new_group(backend="gloo")
    value = torch.ones(2)
    if rank == 1:
        dist.barrier(side)
    work = dist.all_reduce(value, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=0.2))
        dist.barrier(side)
    assert work.wait()
    assert work.is_completed()
    assert work.result()[0].tolist() == work.get_future().value()[0].tolist() == [2, 2]

    assert functional.all_reduce(value, "sum", dist.group.WORLD).tolist() == [4, 4]
    assert torch._C._distributed_c10d._get_work_registry_size() == 0

    assert dist.group.WORLD._get_sequence_number_for_group() == 2


@pytest.mark.xfail(
    torch.__version__ < "2.14", reason="its profiler can drop the event of a deferred launch"
)
@pytest.mark.checked_ranks(2)
def test_the_profiler_sees_a_deferred_launch():
    rank = dist.get_rank()
    for step in range(6):
        with torch.profiler.profile() as profile:
            time.sleep(0.05 * (rank == step % 2))
            dist.all_reduce(torch.ones(2))
        assert "gloo:all_reduce" in [event.name for event in profile.events()]


def test_the_flight_recorder_has_each_call_once(run):
    run(
        """
        import pickle

        rank, world = start()
        dist.all_reduce(torch.ones(2))
        time.sleep(0.1 * rank)
        dist.broadcast(torch.ones(2), 0, async_op=True).wait()
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        assert [e["profiling_name"] for e in entries] == ["gloo:all_reduce", "gloo:broadcast"]
        """,
        TORCH_FR_BUFFER_SIZE="100",
    ).assert_clean()


def test_an_op_that_gloo_lacks_raises_its_error_and_is_still_compared(run):
    if not hasattr(torch.distributed, "gather_single"):
        pytest.skip("this torch has no gather_single")
    run("""
        rank, world = start()
        whole = torch.zeros(4) if rank == 0 else None
        with pytest.raises(RuntimeError, match="gloo does not support gather_single"):
            dist.gather_single(torch.ones(2), whole, dst=0)
        dist.gather_single(torch.ones(2 + rank), whole, dst=0)  # blame
        wrong_result_used()
    """).report("mismatch", [], ["[2]", "[3]"], told=[0, 1])
