"""Ranks that are blocked behind their GPU get the error, and nobody reads what an abort leaves."""

import atexit
import ctypes
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import checked_nccl
from gpu.programs.common import (
    CLEAN,
    ENDED,
    KILLED,
    RAISED,
    announce,
    await_event,
    await_report,
    full,
    main,
    program,
    start,
    start_again,
    use,
    warm,
)

PATIENT = {"plain": "not run", "CHECKED_NCCL_EXIT_S": "60"}
"""Nothing in these programs may rest on that limit."""
IMPATIENT = PATIENT | {"CHECKED_NCCL_EXIT_S": "4"}


def launch_ahead_of_a_mismatch(rank, world, group=None):
    """The last rank comes when the others have launched, and differs. It raises here."""
    x = full(1, 4 + (rank == world - 1))
    if rank == world - 1:
        await_event("launched", *range(world - 1))
    dist.all_reduce(x, group=group)
    announce("launched")
    return x


class Reading(torch.autograd.Function):
    """Its backward pass runs on a thread of torch's."""

    @staticmethod
    def forward(context, weight, x):
        context.x = x
        return weight.clone()

    @staticmethod
    def backward(context, gradient):
        use(context.x)
        return gradient, None


def in_item(x):
    try:
        return x[0].item()
    except checked_nccl.CollectiveError:
        return "raised"


def in_condition(x):
    try:
        if x[0] != x[0]:  # What follows it is outside the `try`.
            pass
    except checked_nccl.CollectiveError:
        return "raised"


def in_synchronize(_):
    with pytest.raises(checked_nccl.CollectiveError):
        torch.cuda.synchronize()
    return "raised"


def in_backward(x):
    with pytest.raises(checked_nccl.CollectiveError):
        Reading.apply(torch.ones(1, device="cuda", requires_grad=True), x).sum().backward()
    return "raised"


def catch_and_go_on():
    reads = [in_item, in_condition, in_synchronize, in_backward]
    rank, world = start()
    warm()
    in_condition(full(1))
    with pytest.raises(AttributeError):  # This loads the kernels, and uses no result.
        in_backward(None)
    if rank == world - 1:
        with pytest.raises(checked_nccl.CollectiveError):
            launch_ahead_of_a_mismatch(rank, world)
    else:
        assert reads[rank](launch_ahead_of_a_mismatch(rank, world)) == "raised"
    began = time.monotonic()
    dist.destroy_process_group()
    assert time.monotonic() < began + 50
    start_again()
    dist.all_reduce(x := full(1, requires_grad=True) * 1)
    x.sum().backward()
    assert x.eq(world).all()


@program(ranks=5, kind="mismatch", ends=(CLEAN,) * 5, mentions=["parameters"], **PATIENT)
def each_way_to_wait_on_a_network():
    catch_and_go_on()


@program(ranks=5, kind="mismatch", ends=(CLEAN,) * 5, gpus=5, **PATIENT)
def each_way_to_wait_on_one_host():
    catch_and_go_on()


@program(kind="mismatch", ends=(CLEAN, RAISED), **PATIENT)
def a_thread_that_makes_no_calls_reads_the_result():
    rank, world = start()
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    results = []
    reader = threading.Thread(target=lambda: results.append(in_item(x)))
    bystander = threading.Thread(target=lambda: results.append(reader.join()))
    reader.start()
    bystander.start()
    await_report()
    with pytest.raises(checked_nccl.CollectiveError):
        dist.barrier()
    bystander.join()
    assert results == ["raised", None]


@program(kind="mismatch", ends=(CLEAN, RAISED), **PATIENT)
def a_rank_that_is_busy_gets_the_error_from_its_next_call():
    rank, world = start()
    warm()
    launch_ahead_of_a_mismatch(rank, world)
    await_report()
    time.sleep(2)
    with pytest.raises(checked_nccl.CollectiveError):
        dist.barrier()
    torch.cuda.synchronize()


@program(kind="mismatch", ends=(CLEAN, RAISED), **IMPATIENT)
def a_rank_that_polls_gets_the_error_at_the_limit():
    rank, world = start()
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    done = torch.cuda.current_stream().record_event()
    with pytest.raises(checked_nccl.CollectiveError):
        while not done.query():
            time.sleep(0.01)
        use(x)


@program(ranks=3, kind="mismatch", ends=(ENDED, RAISED, RAISED), **IMPATIENT)
def a_rank_that_keeps_the_gil_is_ended_and_its_peer_raises():
    rank, world = start()
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    if rank == 0:
        ctypes.PyDLL(None).sleep(100)
    use(x)


@program(kind="mismatch", ends=(ENDED, RAISED), **IMPATIENT)
def a_rank_that_no_abort_can_free_is_ended():
    rank, world = start()
    torch.cuda._sleep(1)
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    torch.cuda._sleep(200 * 10**9)
    use(x)


@program(kind="mismatch", mentions=["GPU calls are aborted"], modes=["named"], **PATIENT)
def a_mismatch_on_the_cpu_beside_a_call_on_the_gpu():
    rank, _ = start()
    warm()
    if rank == 0:
        dist.all_reduce(full(1))
    dist.all_reduce(torch.ones(4 + rank))


@program(kind="mismatch", ends=((70,), RAISED), **PATIENT)
def an_exit_handler_reads_the_result():
    rank, world = start()
    warm()
    atexit.register(use, launch_ahead_of_a_mismatch(rank, world))
    raise SystemExit


def chain(fault):
    """A sum is passed through the groups 0-1, 1-2 and so on, and the last rank reads it."""
    rank, world = start()
    pairs = [dist.new_group([first, first + 1]) for first in range(world - 1)]
    own = pairs[max(rank - 1, 0) : rank + 1]
    warm(*own)
    if rank == 0:
        await_event("launched", *range(1, world))
        return fault(own[0])
    x = full(1)
    for pair in own:
        dist.all_reduce(x, group=pair)
    announce("launched")
    if rank == world - 1:
        use(x)
    await_report()
    dist.barrier(own[0])


CHAIN = {"ranks": 6, "gpus": 6, **PATIENT}


@program(kind="mismatch", **CHAIN)
def chain_of_groups():
    chain(lambda group: dist.all_reduce(full(1, 5), group=group))


@program(kind="rank_lost", ends=(KILLED,) + (RAISED,) * 5, **CHAIN)
def chain_of_groups_behind_a_death():
    chain(lambda _: os.kill(os.getpid(), signal.SIGKILL))


@program(ranks=3, kind="mismatch", ends=(CLEAN, RAISED, RAISED), **PATIENT)
def abort_beside_a_blocked_rank():
    rank, world = start()
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    if rank == 1:
        use(x)
    await_report()
    c10d._abort_process_group()
    torch.cuda.synchronize()


@program(ranks=3, kind="rank_lost", suspects=[0], ends=(CLEAN, RAISED, RAISED), **PATIENT)
def abort_of_a_sound_group():
    """Rank 2 is only late. It comes after the abort, and would meet what that has left."""
    rank, _ = start()
    warm()
    if rank == 2:
        await_event("aborted", 0)
    dist.all_reduce(x := full(1))
    announce("launched")
    if rank != 0:
        use(x)
    await_event("launched", 1)
    c10d._abort_process_group()
    torch.cuda.synchronize()
    announce("aborted")


@program(ranks=3, kind="rank_lost", suspects=[0], ends=(CLEAN, CLEAN, RAISED), **PATIENT)
def abort_of_a_sound_group_ahead_of_another():
    """Nobody else has a call in the aborted group, but rank 2 waits for one that is behind it."""
    rank, _ = start()
    first, second = dist.new_group([0, 1]), dist.new_group([0, 2])
    own = [[first, second], [first], [second]][rank]
    warm(*own)
    if rank != 1:
        x = full(1)
        for group in own:
            dist.all_reduce(x, group=group)
    if rank == 2:
        use(x)
    if rank == 0:
        c10d._abort_process_group(first)
        announce("aborted")
    await_event("aborted", 0)
    c10d._abort_process_group()


@program(**PATIENT)
def every_rank_aborts_its_stuck_calls():
    rank, _ = start()
    groups = [dist.new_group(), dist.new_group()]
    warm(*groups)
    dist.all_reduce(full(1), group=groups[rank])
    announce("launched")
    await_event("launched", 1 - rank)
    c10d._abort_process_group()
    torch.cuda.synchronize()


@program(kind="mismatch", ends=(CLEAN, RAISED), **PATIENT)
def abort_from_another_thread():
    """As a restart layer does. The thread that waits for the GPU must still raise."""
    rank, world = start()
    warm()
    x = launch_ahead_of_a_mismatch(rank, world)
    layer = threading.Thread(target=lambda: (await_report(), c10d._abort_process_group()))
    layer.start()
    await_report()
    assert in_item(x) == "raised"
    layer.join()


if __name__ == "__main__":
    main(globals())
