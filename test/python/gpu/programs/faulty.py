"""Programs with one fault each. Plain NCCL hangs or is wrong, and the checker says why."""

import os
import signal
import time

import torch
import torch.distributed as dist

from gpu.programs.common import (
    CLEAN,
    KILLED,
    NEW_BACKEND,
    RAISED,
    TOLD,
    announce,
    await_event,
    await_report,
    full,
    init,
    main,
    program,
    start,
    use,
    warm,
)


@program(ranks=3, kind="mismatch", suspects=[2], mentions=["shape"], plain="wrong")
def shape_differs():
    rank, _ = start()
    warm()
    dist.all_reduce(x := full(1, 8 if rank == 2 else 4))  # blame
    use(x)


@program(kind="mismatch", mentions=["differ in op"], ends=(TOLD, TOLD), plain="wrong")
def op_differs_in_first_call():
    rank, _ = start()
    dist.all_reduce(x := full(1)) if rank else dist.broadcast(x := full(1), 1)  # blame
    use(x)


def differ_late(rank):
    """Rank 1 comes when rank 0 has launched, or on plain NCCL could be blocked in that."""
    if rank == 1:
        await_event("coming", 0)
        time.sleep(2.5)
    announce("coming")
    dist.all_reduce(x := full(1, 4 + rank))
    use(x)


@program(kind="mismatch", mentions=["may have started"], plain="wrong")
def late_rank_differs():
    rank, _ = start()
    warm()
    differ_late(rank)


@program(kind="mismatch", ends=(TOLD, RAISED), mentions=["may have started"], plain="wrong")
def late_rank_differs_in_first_call():
    """Rank 0 is blocked in connecting, until it is ended or rank 1's exit breaks that off."""
    differ_late(start()[0])


@program(kind="mismatch", plain="wrong", TORCH_NCCL_BLOCKING_WAIT="1")
def late_rank_differs_with_blocking_wait():
    late_rank_differs()


@program(kind="skipped", suspects=[1], ends=(RAISED, CLEAN), plain="hangs")
def skipped_call():
    rank, _ = start()
    warm()
    if rank == 0:
        dist.all_reduce(x := full(1))  # blame
        use(x)


@program(kind="skipped", suspects=[1], ends=(RAISED, CLEAN), plain="hangs")
def skipped_call_and_late_exit():
    rank, _ = start()
    warm()
    if rank == 0:
        dist.all_reduce(x := full(1))  # blame
        announce("launched")
        use(x)
    await_event("launched", 0)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@program(ranks=3, kind="rank_lost", suspects=[1], ends=(RAISED, KILLED, RAISED), plain="hangs")
def killed_rank():
    rank, _ = start()
    warm()
    announce("warm")
    if rank == 1:
        await_event("warm", 0, 2)
        die()
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(ranks=3, kind="rank_lost", suspects=[1], ends=(RAISED, KILLED, RAISED), plain="hangs")
def killed_after_launch():
    rank, _ = start()
    warm()
    torch.cuda._sleep(60 * 10**9 if rank == 1 else 0)
    dist.all_reduce(x := full(1))  # blame
    announce("launched")
    if rank == 1:
        await_event("launched", 0, 2)
        die()
    use(x)


@program(
    ranks=3,
    kind="rank_lost",
    suspects=[1],
    ends=(RAISED, KILLED, RAISED),
    plain="hangs",
)
def killed_after_launch_on_a_network():
    os.environ.update(NCCL_HOSTID=os.environ["RANK"])
    killed_after_launch()


# torchrun sets the first.
QUICK_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200",
}


@program(
    ranks=3,
    kind="rank_lost",
    suspects=[1],
    ends=(RAISED, KILLED, RAISED),
    plain="wrong|fails",
    **QUICK_WATCHDOG,
)
def watchdog_aborts_promptly_after_a_death():
    killed_after_launch_on_a_network()


@program(
    ranks=3,
    kind="timeout",
    suspects=[2],
    plain="wrong",
    **QUICK_WATCHDOG,
)
def watchdog_aborts_promptly():
    rank, _ = start(timeout_s=8)
    warm()
    time.sleep(11 * (rank == 2))
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(kind="timeout", suspects=[1], ends=(RAISED, CLEAN), plain="hangs")
def item_behind_a_collective():
    rank, _ = start(timeout_s=8)
    warm()
    if rank == 1:
        await_report()
        return
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(kind="deadlock", mentions=["behind one that cannot end"], plain="hangs")
def two_groups_in_opposite_order():
    rank, _ = start()
    groups = [dist.new_group(), dist.new_group()]
    warm(*groups)
    for group in groups[:: 1 - 2 * rank]:
        dist.all_reduce(x := full(1), group=group)  # blame
    use(x)


@program(kind="deadlock", ends=(TOLD, TOLD), plain="hangs")
def two_new_groups_in_opposite_order():
    rank, _ = start()
    for group in [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]:
        dist.all_reduce(x := full(1), group=group)  # blame
    use(x)


@program(kind="deadlock", mentions=["wait for their GPUs"], plain="hangs")
def items_behind_different_groups():
    rank, _ = start(timeout_s=600)
    groups = [dist.group.WORLD, dist.new_group()]
    warm(*groups)
    dist.all_reduce(x := full(1), group=groups[rank])  # blame
    use(x)


@program(kind="deadlock", mentions=["send first"], ends=(TOLD, TOLD), plain="hangs")
def both_receive_first():
    """Both are blocked in connecting. The end of one may break that off for the other."""
    rank, _ = start(timeout_s=600)
    warm()
    dist.recv(x := full(1), 1 - rank)  # blame
    dist.send(x, 1 - rank)
    use(x)


@program(kind="mismatch", mentions=["differ in shape"], ends=(TOLD, TOLD), plain="hangs")
def send_and_recv_differ():
    """An end that is launched before the other has come is blocked in connecting."""
    rank, _ = start()
    warm()
    (dist.recv if rank else dist.send)(x := full(1, 4 + 4 * rank), 1 - rank)  # blame
    dist.barrier()
    use(x)


@program(kind="mismatch", mentions=["differ in dtype"], plain="wrong")
def send_differs_from_a_recv_that_is_on_the_gpu():
    rank, _ = start()
    warm()
    move = dist.recv if rank else dist.send
    move(full(1), 1 - rank)
    torch.cuda.synchronize()
    if rank == 0:
        await_event("launched", 1)
    move(x := full(1, dtype=torch.float32 if rank else torch.int32), 1 - rank)  # blame
    announce("launched")
    if rank == 1:
        use(x)


@program(kind="mismatch", mentions=["differ in dtype"], plain="wrong")
def batch_differs_from_a_single_recv_on_a_split():
    """A split connects eagerly, so all its messages share one communicator."""
    rank, _ = start(bind=True)
    group = dist.split_group(split_ranks=[[0, 1]])
    warm(group)
    x = full(1, dtype=torch.float32 if rank else torch.int32)
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1, group)])  # blame
    else:
        dist.recv(x, 0, group)  # blame
    dist.barrier(group)
    use(x)


def batch_against_a_single_recv(rank):
    if rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x := full(1), 1)])[0].wait()
    else:
        dist.recv(x := full(0), 0)
    return x


@program(
    kind="deadlock",
    mentions=["in a batch", "batch_isend_irecv at both ends"],
    ends=(TOLD, TOLD),
    plain="fails",
)
def batched_send_against_a_single_recv():
    """These backends give each pair of ranks a communicator for its single messages.

    The first rank to be ended may unblock the other, which then raises.
    """
    lazy = "nccl-lazy" if NEW_BACKEND else None
    if lazy and os.environ["BACKEND"] != "nccl":
        import checked_nccl

        checked_nccl.register(lazy := "checked_lazy", cuda="nccl-lazy")
    rank, _ = start(timeout_s=8, backend=lazy)
    warm()
    use(batch_against_a_single_recv(rank))


@program(
    ranks=3, kind="mismatch", suspects=[2], mentions=["every rank of the parent"], plain="hangs"
)
def new_group_on_members_only():
    rank, _ = start(bind=True)
    if rank < 2:
        dist.new_group([0, 1])  # blame
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(kind="mismatch", mentions=["split_group([0, 1]"], plain="hangs")
def split_group_on_one_rank():
    rank, _ = start(bind=True)
    if rank == 0:
        dist.split_group(split_ranks=[[0, 1]])  # blame
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(ranks=3, kind="mismatch", mentions=["split_ranks"], plain="wrong")
def splits_differ():
    rank, _ = start(bind=True)
    group = dist.split_group(split_ranks=[[0, 1], [2]] if rank == 0 else [[0], [1, 2]])  # blame
    dist.all_reduce(x := full(1), group=group)
    use(x)


@program(ranks=4, kind="skipped", suspects=[3], ends=(RAISED,) * 3 + (CLEAN,), plain="fails|hangs")
def device_mesh_on_some_ranks():
    rank, _ = start(bind=True)
    if rank < 3:
        dist.init_device_mesh("cuda", (2, 2))  # blame
        use(full(1))


@program(
    kind="mismatch",
    mentions=["differ in form", "one tensor at a time"],
    plain="wrong",
    skip=not NEW_BACKEND and "the old backend gathers a list through a flat buffer",
)
def list_against_a_flat_tensor():
    rank, _ = start()
    x = full(0, 8)
    if rank == 0:
        dist.all_gather(list(x.chunk(2)), full(1))  # blame
    else:
        dist.all_gather_into_tensor(x, full(1))  # blame
    use(x)


@program(
    ranks=3,
    kind="invalid_call",
    suspects=[1],
    mentions=["do not fit together", "length is 4"],
    plain="wrong",
    skip=NEW_BACKEND and "the new backend refuses it",
)
def list_of_the_wrong_length():
    rank, world = start()
    dist.all_gather(parts := [full(0) for _ in range(world + (rank == 1))], full(1))  # blame
    use(parts[-1])


def one_learns_and_one_is_blocked(then):
    """Ranks 0 and 1 launch. An abort by rank 0 would hand rank 1 a sum that lacks rank 2."""
    rank, _ = start()
    warm()
    if rank == 2:
        await_event("launched", 0, 1)
    dist.all_reduce(x := full(1, 4 + (rank == 2)))
    announce("launched")
    if rank == 0:
        await_report()
        then()
    else:
        use(x)


@program(ranks=3, kind="mismatch", suspects=[2], plain="wrong")
def error_ends_a_rank_beside_a_blocked_one():
    one_learns_and_one_is_blocked(dist.barrier)


@program(ranks=3, kind="mismatch", suspects=[2], plain="wrong")
def destroy_beside_a_blocked_rank():
    one_learns_and_one_is_blocked(dist.destroy_process_group)


@program(kind="invalid_call", mentions=["the same GPU"], plain="fails")
def two_ranks_on_one_gpu():
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.set_device(0)
    init()
    dist.all_reduce(x := full(1))
    use(x)


@program(kind="mismatch", mentions=["differ in op"], plain="wrong")
def barrier_on_one_rank():
    rank, _ = start()
    warm()
    if rank == 0:
        dist.barrier()  # blame
    dist.all_reduce(x := full(1))  # blame
    use(x)


@program(kind="mismatch", ends=(RAISED, TOLD), mentions=["differ in op"], plain="wrong")
def barrier_on_one_rank_as_the_first_call():
    rank, _ = start()
    if rank == 0:
        dist.barrier()  # blame
    dist.all_reduce(x := full(1))  # blame
    use(x)


if __name__ == "__main__":
    main(globals())
