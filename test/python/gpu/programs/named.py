"""The name `checked_nccl` brings Gloo beside NCCL, which neither kind of job may notice."""

import os
import time

import torch
import torch.distributed as dist
from job import take_gpu

from gpu.programs.common import (
    NEW_BACKEND,
    backend,
    contexts,
    full,
    init,
    main,
    own_gpu,
    program,
    start,
    start_again,
    warm,
)


def batch_between_two(rank):
    """torch asks for a collective on all ranks before a batch that only some of them make."""
    if rank < 2:
        op = dist.P2POp(dist.irecv if rank else dist.isend, x := full(rank), 1 - rank)
        dist.batch_isend_irecv([op])[0].wait()
        assert x.eq(0).all()


@program(ranks=3)
def barrier_then_batch_on_some_ranks():
    rank, _ = start()
    dist.barrier()
    batch_between_two(rank)
    dist.barrier()


@program(ranks=3)
def barrier_with_device_ids_on_one_rank():
    rank, _ = start()
    for _ in range(2):
        dist.barrier(device_ids=[own_gpu().index] if rank == 0 else None)
        batch_between_two(rank)


@program()
def barrier_then_comm_ptr():
    start()
    dist.barrier(async_op=True).wait()
    assert backend()._comm_ptr()


@program(gpus=2)
def barrier_before_any_rank_has_chosen():
    rank, _ = init()
    dist.barrier(device_ids=[0] if rank == 0 else None)
    dist.barrier()
    take_gpu()
    dist.barrier()
    assert backend()._comm_ptr()
    warm()


@program(gpus=2)
def device_set_after_init():
    init()
    take_gpu()
    warm(None, dist.new_group())
    assert contexts() == [own_gpu().index]


@program(gpus=2, skip=not NEW_BACKEND and "the old backend connects at its first call")
def comm_ptr_first():
    rank, _ = init()
    take_gpu()
    assert rank == 1 or backend()._comm_ptr()
    warm()


@program(ranks=3, gpus=3)
def message_first_while_a_third_rank_is_idle():
    rank, _ = init()
    if rank < 2:
        take_gpu()
        (dist.recv if rank else dist.send)(x := full(rank), 1 - rank)
        assert x.eq(0).all()
    dist.all_gather_object([None] * 3, rank, dist.new_group(backend="gloo"))


@program(ranks=3, gpus=3)
def message_first_after_a_third_rank_has_left():
    rank, _ = init()
    take_gpu()
    if rank < 2:
        time.sleep(1.5)
        (dist.recv if rank else dist.send)(x := full(rank), 1 - rank)
        assert x.eq(0).all()


@program(ranks=4, gpus=4, skip=not NEW_BACKEND and "split_group needs a device_id")
def split_first():
    rank, _ = init()
    take_gpu()
    group = dist.split_group(split_ranks=[[0, 1], [2, 3]])
    dist.barrier(group)
    dist.all_reduce(x := full(rank), group=group)
    assert x.eq(1 + 4 * (rank // 2)).all()


def on_the_cpu(world, group=None):
    dist.barrier(group)
    work = dist.all_reduce(x := torch.ones(1), group=group, async_op=True)
    # A group with a device has its barriers on NCCL alone, with or without the checker.
    if dist.group.WORLD.bound_device_id or dist.get_backend() != "checked_nccl":
        work.wait()
    dist.barrier(group)
    assert x.item() == world
    dist.barrier(group, async_op=True).wait()


@program(ranks=3, modes=["named"], plain="not run", CUDA_VISIBLE_DEVICES="0")
def cpu_only_job():
    _, world = init()
    on_the_cpu(world)
    on_the_cpu(world, dist.new_group())
    dist.broadcast_object_list([None])
    dist.destroy_process_group()
    assert contexts() == []


@program(ranks=3, modes=["named"], plain="not run", CUDA_VISIBLE_DEVICES="0")
def cpu_calls_from_ranks_that_share_a_gpu():
    _, world = init()
    assert full(1).sum().item() == 4
    on_the_cpu(world)


@program(modes=["named"], plain="not run")
def cpu_tensors_beside_gpu_ones():
    _, world = start()
    warm()
    on_the_cpu(world)


@program(ranks=4, GLOO_SOCKET_IFNAME="absent0")
def gloo_has_no_interface():
    _, world = start(bind=True)
    groups = [None, dist.new_group(), dist.split_group(split_ranks=[[0, 1, 2, 3]])]
    warm(*groups)
    for group in groups if os.environ["BACKEND"] != "nccl" else []:
        on_the_cpu(world, group)


@program()
def timeouts():
    def timeout(group):
        return group._get_backend(own_gpu()).options._timeout

    start(bind=True, timeout_s=None)
    for group in (dist.group.WORLD, dist.new_group(), dist.split_group(split_ranks=[[0, 1]])):
        assert timeout(group) == dist.constants.default_pg_nccl_timeout
    dist.destroy_process_group()
    # Lightning passes this very object.
    start_again(timeout=dist.default_pg_timeout)
    for group in (dist.group.WORLD, dist.new_group(timeout=dist.default_pg_timeout)):
        assert timeout(group) == dist.default_pg_timeout


@program()
def autograd_collectives_take_nccls_path():
    from torch.distributed.nn import functional

    rank, _ = start()
    x = full(rank).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.cat(functional.all_gather(x)).sum().backward()
    assert x.grad.eq(2).all()
    assert any("reduce_scatter" in event.name for event in profile.events())


@program()
def one_name_for_each_device():
    if os.environ["BACKEND"] == "nccl":
        start(backend="cpu:gloo,cuda:nccl")
    else:
        start(backend="cpu:checked_nccl,cuda:checked_nccl")
    warm()
    on_the_cpu(2)


if __name__ == "__main__":
    main(globals())
