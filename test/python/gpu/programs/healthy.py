"""Correct programs. They must end cleanly with and without the checker."""

import copy
import os
import pickle
import tempfile
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from gpu.programs.common import (
    NEW_BACKEND,
    announce,
    await_event,
    backend,
    contexts,
    full,
    main,
    own_gpu,
    program,
    start,
    start_again,
    until,
    warm,
)


def every_collective(rank, world, group=None, splits=None, **how):
    def done(work):
        assert (work is not None) == how.get("async_op", False)
        return work and work.wait()

    how["group"] = group
    root = dist.get_global_rank(group or dist.group.WORLD, world - 1)
    ranks = torch.arange(float(world), device="cuda")
    done(dist.all_reduce(x := full(rank), **how))
    assert x.eq(ranks.sum()).all()
    done(dist.all_reduce(x := full(rank), dist.ReduceOp.AVG, **how))
    assert x.allclose(ranks.mean())
    done(dist.broadcast(x := full(rank), root, **how))
    assert x.eq(world - 1).all()
    done(dist.reduce(x := full(rank), root, **how))
    assert rank != world - 1 or x.eq(ranks.sum()).all()
    done(dist.all_gather_into_tensor(x := full(0, world), full(rank, 1), **how))
    assert x.equal(ranks)
    done(dist.all_gather(parts := [full(0, 1) for _ in ranks], full(rank, 1), **how))
    assert torch.cat(parts).equal(ranks)
    done(dist.reduce_scatter_tensor(x := full(0, 1), ranks.clone(), **how))
    assert x.item() == rank * world
    done(dist.reduce_scatter(x := full(0, 1), list(ranks.clone().split(1)), **how))
    assert x.item() == rank * world
    done(dist.all_to_all_single(x := full(0, world), full(rank, world), splits, splits, **how))
    assert x.equal(ranks)
    done(dist.all_to_all(parts, [full(rank, 1) for _ in ranks], **how))
    done(dist.gather(full(rank, 1), parts if rank == world - 1 else None, root, **how))
    done(dist.scatter(x := full(0, 1), parts if rank == world - 1 else None, root, **how))
    assert x.item() == rank
    done(dist.barrier(**how))


@program(ranks=4)
def blocking():
    every_collective(*start())


@program(ranks=3)
def asynchronous():
    every_collective(*start(), async_op=True)


@program()
def device_id():
    every_collective(*start(bind=True))


def subgroups(bind):
    rank, _ = start(bind)
    for members in ([0, 1], [1, 2], [0, 2]):
        group = dist.new_group(members)
        if rank in members:
            every_collective(members.index(rank), 2, group)


@program(ranks=3)
def new_group():
    subgroups(bind=False)


@program(ranks=3)
def new_group_bound():
    subgroups(bind=True)


@program(ranks=3)
def new_group_nccl_and_gloo():
    rank, _ = start(bind=True)
    for name, device, size in (("nccl", "cuda", 2), ("gloo", "cpu", 3)):
        group = dist.new_group(list(range(size)), backend=name)
        if rank < size:
            dist.all_reduce(x := torch.ones(1, device=device), group=group)
            assert x.item() == size


@program(ranks=4)
def split_group():
    rank, _ = start(bind=True)
    every_collective(rank % 2, 2, dist.split_group(split_ranks=[[0, 1], [2, 3]]))


@program(ranks=3)
def split_group_leaving_one_out():
    rank, _ = start(bind=True)
    group = dist.split_group(split_ranks=[[0, 2]])
    if rank != 1:
        every_collective(rank // 2, 2, group)
    dist.barrier()


def mesh(bind):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    start(bind)
    grid = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = torch.arange(16.0, device="cuda").view(4, 4)
    spread = distribute_tensor(whole, grid, [Shard(0), Shard(1)])
    assert (spread @ spread).full_tensor().equal(whole @ whole)
    assert spread.redistribute(grid, [Replicate(), Shard(0)]).full_tensor().equal(whole)


@program(ranks=4)
def device_mesh():
    mesh(bind=False)


@program(ranks=4)
def device_mesh_bound():
    mesh(bind=True)


@program(ranks=3)
def send_and_batch():
    rank, world = start()
    warm()
    if rank < 2:
        (dist.send if rank == 0 else dist.recv)(x := full(rank + 5), 1 - rank)
        assert x.eq(5).all()
    for size in (4, 200_000):
        ops = [
            dist.P2POp(dist.isend, full(rank, size), (rank + 1) % world),
            dist.P2POp(dist.irecv, x := full(-1, size), (rank - 1) % world),
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        assert x.eq((rank - 1) % world).all()


@program()
def coalescing():
    rank, _ = start()
    gpu = own_gpu()
    for device in (None, gpu):
        for asynchronous in (False, True):
            with dist._coalescing_manager(device=device, async_ops=asynchronous) as manager:
                dist.all_reduce(a := full(1))
                dist.all_reduce(b := full(2, 7))
            manager.wait()
            assert a.eq(2).all() and b.eq(4).all()
    with dist._coalescing_manager(device=gpu, async_ops=True) as manager:
        dist.broadcast(a := full(rank), 0, async_op=True)
        dist.broadcast(b := full(rank), 1, async_op=True)
    manager.wait()
    assert a.eq(0).all() and b.eq(1).all()


@program(ranks=3)
def objects():
    rank, world = start()
    dist.all_gather_object(gathered := [None] * world, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(box := [rank], 1)
    assert box == [1]
    dist.gather_object(rank, gathered if rank == 0 else None)
    dist.scatter_object_list(box, gathered)
    assert box == [rank]
    if rank < 2:
        (dist.send_object_list if rank == 0 else dist.recv_object_list)(box, 1 - rank)
        assert box == [0]


def train(wrap):
    """The wrapped model must follow one that sees all the ranks' data."""
    rank, world = start()
    alone = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).cuda()
    model = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (alone, model)]
    for _ in range(4):
        data = torch.randn(world, 5, 8, device="cuda")
        alone(data).square().mean().backward()
        model(data[rank]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert model(data[0]).allclose(alone(data[0]), atol=1e-5)
    return model


@program()
def ddp():
    train(lambda model: DDP(model, device_ids=[torch.cuda.current_device()]))


@program()
def ddp_with_hook_and_unused():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def wrap(model):
        model = DDP(model, find_unused_parameters=True)
        model.register_comm_hook(None, allreduce_hook)
        return model

    train(wrap)


def shard(model):
    from torch.distributed.fsdp import fully_shard

    for part in (model[0], model[2], model):
        fully_shard(part)
    return model


@program()
def fsdp2():
    train(shard)


@program()
def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    train(FullyShardedDataParallel)


@program()
def checkpoint():
    import torch.distributed.checkpoint as dcp

    model = train(shard)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        dcp.save(model.state_dict(), checkpoint_id=folder[0])
        dcp.load(model.state_dict(), checkpoint_id=folder[0])
        dist.barrier()


@program()
def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, world = start()
    stage = PipelineStage(nn.Linear(4, 4).cuda(), rank, world, own_gpu())
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        data = torch.randn(8, 4, device="cuda")
        schedule.step(data) if rank == 0 else schedule.step(target=data)


@program()
def destroy_and_start_again():
    for begin, bind in ((start, False), (start_again, True)):
        _, world = begin(bind=bind)
        dist.all_reduce(x := full(1))
        assert x.eq(world).all()
        dist.destroy_process_group()


@program()
def abort():
    start()
    warm(None, dist.new_group())
    dist.distributed_c10d._abort_process_group()


@program()
def exit_without_destroy():
    start()
    dist.all_reduce(full(1), async_op=True)
    torch.cuda.synchronize()
    raise SystemExit


@program()
def what_waits_for_a_late_peer():
    """The software GPU is held to these facts, and real hardware is asked for them."""
    rank, _ = start(bind=True)

    def check(turn, call, alone):
        """`alone` is how far rank 0 gets before rank 1 comes."""
        x, seen = full(1), []

        def make():
            torch.cuda.set_device(x.device)
            call(x)
            seen.append("returned")
            torch.cuda.current_stream().synchronize()
            seen.append("ended")

        if rank == 1:
            await_event(turn, 0)
            return make()
        (thread := threading.Thread(target=make)).start()
        until(lambda: len(seen) >= len(alone))
        thread.join(2)
        assert seen == alone, (turn, seen)
        announce(turn)
        thread.join()

    def message(x):
        (dist.recv if rank else dist.send)(x, 1 - rank)

    for turn, (call, alone) in enumerate(
        [
            (dist.all_reduce, []),
            (dist.all_reduce, ["returned"]),
            (lambda x: dist.broadcast(x, 0), ["returned", "ended"]),
            (message, []),
            (message, ["returned", "ended"]),
        ]
    ):
        check(turn, call, alone)


@program()
def slow_rank():
    rank, _ = start()
    warm()
    time.sleep(3 * rank)
    dist.all_reduce(x := full(1))
    assert x.sum().item() == 8


@program()
def slow_gpu():
    rank, _ = start()
    other = dist.new_group()
    warm(None, other)
    torch.cuda._sleep(5 * 10**9 * rank)
    began = time.monotonic()
    for group in (None, other, None):
        dist.all_reduce(x := full(1), group=group)
    assert time.monotonic() - began < 3, "a call waited for the GPU"
    assert x.sum().item() == 8


@program()
def async_in_opposite_order():
    rank, _ = start()
    groups = [dist.new_group(), dist.new_group()]
    warm(*groups)
    works = [dist.all_reduce(full(1), group=g, async_op=True) for g in groups[:: 1 - 2 * rank]]
    for work in works:
        work.wait()
    torch.cuda.synchronize()


@program(gpus=2)
def no_context_on_other_gpus():
    start()
    dist.barrier()
    dist.all_reduce(full(1), async_op=True)
    torch.cuda._sleep(5 * 10**8)
    warm()
    time.sleep(0.5)
    assert contexts() == [own_gpu().index]


@program()
def barrier_waits_for_the_stream():
    start(bind=True)
    for options in ({}, {"device_ids": [own_gpu().index]}):
        torch.cuda._sleep(3 * 10**8)
        slept = torch.cuda.current_stream().record_event()
        dist.barrier(**options)
        assert slept.query()


@program()
def pg_options():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    every_collective(*start(pg_options=options))


@program(TORCH_NCCL_USE_COMM_NONBLOCKING="1")
def nonblocking_communicators():
    rank, world = start(bind=True)
    every_collective(rank, world, dist.new_group(), splits=[1] * world)


@program(TORCH_NCCL_USE_COMM_NONBLOCKING="1", skip=NEW_BACKEND and "the new backend waits for it")
def nonblocking_all_to_all_of_equal_parts():
    """torch takes NCCL's "in progress" for an error here, with and without the checker."""
    start(bind=True)
    with pytest.raises(RuntimeError, match="NCCL operation in progress"):
        dist.all_to_all_single(full(0, 2), full(1, 2))
    os._exit(0)


@program(TORCH_NCCL_BLOCKING_WAIT="1")
def blocking_wait():
    every_collective(*start(), async_op=True)


@program(CHECKED_NCCL_VALUES="1")
def value_checks():
    rank, world = start()
    every_collective(rank, world)
    every_collective(rank, world, async_op=True)


@program(CHECKED_NCCL_VALUES="1")
def value_checks_fsdp2():
    train(shard)


@program(TORCH_FR_BUFFER_SIZE="100")
def flight_recorder():
    def entries(name):
        dumps = torch._C._distributed_c10d
        trace = dumps._dump_fr_trace(backend=name) if NEW_BACKEND else dumps._dump_nccl_trace()
        return [
            (e["profiling_name"].split(":")[1], e["state"]) for e in pickle.loads(trace)["entries"]
        ]

    start()
    warm()
    until(lambda: entries(backend().name()) == [("all_reduce", "completed")])


@program()
def set_timeout():
    start()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=77))
    assert backend().options._timeout == timedelta(seconds=77)
    warm()


@program()
def memory_pool():
    start(bind=True)
    if not NEW_BACKEND and not backend().supports_tensor_alloc(own_gpu()):  # It needs multicast.
        with pytest.raises(RuntimeError, match="not supported"):
            _ = backend().mem_allocator
        return
    pool = torch.cuda.MemPool(backend().mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        x = full(1)
    backend().register_mem_pool(pool)
    dist.all_reduce(x)
    assert x.eq(2).all()
    backend().deregister_mem_pool(pool)


if __name__ == "__main__":
    main(globals())
