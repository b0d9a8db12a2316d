"""Correct programs that lean on NCCL's own ways."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from job import take_gpu
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel as DDP

from gpu.programs.common import (
    NEW_BACKEND,
    announce,
    await_event,
    backend,
    full,
    init,
    main,
    own_gpu,
    program,
    start,
    warm,
)


@program()
def ephemeral_timeout():
    rank, _ = start(timeout_s=6)
    warm()
    (dist.recv if rank else dist.send)(full(1), 1 - rank)
    torch.cuda.synchronize()
    for call in (dist.all_reduce, lambda x: (dist.send if rank else dist.recv)(x, 1 - rank)):
        time.sleep(1.2)  # For the watchdog to see the last call's end.
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=60))
        time.sleep(7 * rank)
        call(full(1))
        torch.cuda.synchronize()


@program(ranks=3, SOFTGPU_CONNECT_MS="5000")
def slow_connections():
    """Rank 2 waits in its first call while the others connect a group of their own."""
    rank, _ = start(timeout_s=7)
    pair = dist.new_group([0, 1])
    if rank < 2:
        warm(pair)
    warm()
    if rank < 2:
        (dist.recv if rank else dist.send)(full(1), 1 - rank)
    torch.cuda.synchronize()


@program()
def first_sample_behind_a_call_that_needs_this_host():
    """Loading the kernels of a sample would wait for that call."""
    rank, _ = start()
    other, solo = dist.new_group(), dist.new_subgroups(1)[0]
    warm(other)
    alone, model = (DDP(nn.Linear(300, 300).cuda(), process_group=each) for each in (solo, None))
    for each in (alone, model):  # The first takes no samples, and loads the program's own kernels.
        loss = each(full(1, 300)).sum()
        if each is model and rank == 0:
            work = dist.all_reduce(full(1), group=other, async_op=True)
        loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    announce("stepped")
    await_event("stepped", 0)
    work.wait() if rank == 0 else dist.all_reduce(full(1), group=other)


@program(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100")
def timeout_that_torch_does_not_enforce():
    rank, _ = start(timeout_s=5)
    warm()
    time.sleep(7 * rank)
    dist.all_reduce(x := full(1))
    assert x.eq(2).all()
    os._exit(0)  # The backend is left with its error, and would not shut down.


@program()
def backend_is_an_instance_of_nccls_class():
    start()
    assert isinstance(backend(), c10d.ProcessGroupNCCL2 if NEW_BACKEND else dist.ProcessGroupNCCL)
    assert isinstance(backend().options.is_high_priority_stream, bool)
    assert c10d._get_process_group_uid(dist.group.WORLD) != -1 or NEW_BACKEND


@program()
def simulated_calls_on_one_rank():
    rank, _ = start(bind=True)
    warm()
    if rank == 0:
        with dist._time_estimator(device=own_gpu()) as estimate:
            dist.all_reduce(x := full(1, 100))
        assert estimate.estimated_time > 0 and x.eq(1).all()
    dist.all_reduce(x := full(1))
    assert x.eq(2).all()


@program()
def batch_against_a_single_recv_on_one_communicator():
    rank, _ = start(bind=True)
    for group in (None, dist.new_group(), dist.split_group(split_ranks=[[0, 1]])):
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, full(7), 1, group)])[0].wait()
        else:
            dist.recv(x := full(0), 0, group)
            assert x.eq(7).all()


@program(skip=NEW_BACKEND and "the new backend has one communicator for both")
def batched_and_single_messages_in_opposite_order():
    rank, _ = start()
    warm()
    move = dist.irecv if rank else dist.isend
    small, large = full(rank), full(rank, 8)
    steps = [
        lambda: move(small, 1 - rank),
        lambda: dist.batch_isend_irecv([dist.P2POp(move, large, 1 - rank)])[0],
    ]
    for order in (steps, steps[:: 1 - 2 * rank]):  # The first round connects.
        for work in [step() for step in order]:
            work.wait()
        assert small.eq(0).all() and large.eq(0).all()


@program(TORCH_NCCL_BLOCKING_WAIT="false")
def refusal_on_one_rank_takes_no_number():
    rank, _ = start()
    if rank == 0:
        with pytest.raises(ValueError, match="must be contiguous"):
            dist.all_reduce(full(1, 6).view(2, 3).t())
    with pytest.raises((RuntimeError, ValueError), match="BAND"):
        dist.all_reduce(full(1), dist.ReduceOp.BAND)
    dist.all_reduce(x := full(1))
    assert x.eq(2).all()


@program(TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
def abort_from_a_thread():
    rank, _ = start()
    warm()
    aborter = threading.Timer(3 + 2 * rank, c10d._abort_process_group)
    aborter.start()
    if rank == 0:
        dist.all_reduce(full(1))
        torch.cuda.synchronize()
    aborter.join()


@program()
def sender_leaves_first():
    rank, _ = start()
    warm()
    for pause in (0, 3):
        time.sleep(pause * rank)
        (dist.recv if rank else dist.send)(x := full(rank), 1 - rank)
        assert x.eq(0).all()


@program()
def root_leaves_first():
    rank, _ = start()
    warm()
    time.sleep(3 * rank)
    dist.broadcast(x := full(rank), 0)
    assert x.eq(0).all()


@program()
def slow_gpu_at_exit():
    rank, _ = start()
    warm()
    torch.cuda._sleep(4 * 10**9 * rank)
    dist.all_reduce(full(1), async_op=True)


@program()
def side_streams_in_opposite_order():
    rank, _ = start()
    groups = [dist.new_group(), dist.new_group()]
    warm(*groups)
    torch.cuda._sleep(5 * 10**9)
    for group in groups[:: 1 - 2 * rank]:
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            dist.all_reduce(full(1), group=group)
    torch.cuda.synchronize()


@program()
def unwaited_receive_before_a_collective():
    rank, _ = start()
    warm()
    for _ in range(2):
        (dist.recv if rank else dist.send)(x := full(rank), 1 - rank)
    work = dist.irecv(x, 0) if rank else dist.isend(x, 1)
    dist.all_reduce(full(1))
    work.wait()


@program()
def send_to_self():
    rank, _ = start()
    warm()
    ops = [dist.P2POp(dist.isend, full(7), rank), dist.P2POp(dist.irecv, x := full(0), rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert x.eq(7).all()


@program()
def uneven_lists_and_dtypes():
    rank, _ = start()
    dist.all_gather(parts := [full(0, 1), full(0, 2)], full(1, 1 + rank))
    dist.reduce_scatter(x := full(0, 1 + rank), parts)
    assert x.eq(2).all()
    for dtype in (torch.bool, torch.bfloat16, torch.complex64, torch.uint8):
        dist.all_reduce(full(1, dtype=dtype))
    dist.all_gather_into_tensor(full(0, 8).to(torch.float8_e4m3fn), full(1).to(torch.float8_e4m3fn))
    dist.all_reduce(full(1, 0))
    dist.all_reduce(x := full(1), dist._make_nccl_premul_sum(full(0.25, 1)))
    assert x.eq(0.5).all()
    dist.all_reduce(full(1, 24).view(1, 2, 3, 4).to(memory_format=torch.channels_last))


@program(CHECKED_NCCL_VALUES="1")
def premultiplied_by_each_ranks_weight():
    rank, _ = start()
    dist.all_reduce(x := full(1), dist._make_nccl_premul_sum(0.25 + rank / 2))
    assert x.eq(1).all()


@program()
def compiled_functional_collectives():
    from torch.distributed import _functional_collectives as functional

    start()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x):
        factor = 2 if dist.get_backend().endswith("nccl") else 0
        return functional.all_reduce(x + 1, "sum", dist.group.WORLD) * factor

    assert twice(full(1)).eq(8).all()


@program(TORCH_DISTRIBUTED_DEBUG="DETAIL")
def debug_detail():
    start()
    warm(None, dist.new_group())


@program(ranks=3, skip=NEW_BACKEND and "the new backend splits even then, and hangs")
def local_synchronization():
    rank, _ = start(timeout_s=12)
    if rank < 2:
        warm(dist.new_group([0, 1], use_local_synchronization=True))
    warm()


@program(modes=["builtin"])
def no_backend_named():
    take_gpu()
    dist.init_process_group()
    warm(None, dist.new_group())


@program(gpus=2, skip=NEW_BACKEND and "the new backend goes by LOCAL_RANK")
def ranks_on_reversed_gpus():
    torch.cuda.set_device(1 - int(os.environ["RANK"]))
    init()
    warm()


@program(gpus=2)
def one_visible_gpu_each():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RANK"]
    torch.cuda.set_device(0)
    init()
    dist.barrier()
    assert backend()._comm_ptr()
    warm()


@program(skip=NEW_BACKEND and "the new backend has no such hook", TORCH_NCCL_ENABLE_TIMING="1")
def completion_hook():
    start()
    seen = []
    dist.group.WORLD._register_on_completion_hook(lambda info: seen.append(info.op_type))
    dist.all_reduce(full(1), async_op=True).wait()
    dist.group.WORLD._wait_for_pending_works()
    assert len(seen) == 1


@program()
def profiled():
    start()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        warm()
    assert [event.name for event in profile.events()].count("nccl:all_reduce") == 1


@program()
def ddp_logs_nccl_settings():
    start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    assert model._get_ddp_logging_data()["backend_name"] == "nccl"


if __name__ == "__main__":
    main(globals())
