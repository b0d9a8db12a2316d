"""CUDA graphs. NCCL asks only that the ranks' GPUs run the same calls, however they got there."""

import time

import torch
import torch.distributed as dist

import checked_nccl
from gpu.programs.common import CLEAN, TOLD, full, main, program, start, use, warm


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


@program()
def captured_and_replayed():
    start()
    warm()
    total = full(1)

    def step():
        dist.all_reduce(total)
        dist.all_reduce(total, async_op=True).wait()
        time.sleep(0.5)

    graph = captured(step)
    graph.replay()
    graph.replay()
    assert total.eq(16).all()


@program()
def captured_at_different_times():
    rank, _ = start()
    warm()
    total = full(1)
    time.sleep(2 * rank)
    graph = captured(lambda: dist.all_reduce(total))
    graph.replay()
    assert total.eq(2).all()


@program()
def capture_while_a_call_is_followed():
    start()
    warm()
    total, graph = full(1).add_(1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        dist.all_reduce(full(1))
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        total.add_(1)
        time.sleep(1.5)
        graph.capture_end()


@program()
def one_rank_records_again():
    rank, _ = start()
    warm()
    total = full(1)
    graph = captured(lambda: dist.all_reduce(total))
    for step in range(4):
        if rank == 1 and step == 1:
            graph = captured(lambda: dist.all_reduce(total))
        if rank == 0 and step == 2:
            graph.reset()
            with torch.cuda.graph(graph):
                dist.all_reduce(total)
        graph.replay()
    dist.all_reduce(total)
    assert total.eq(32).all()


@program(CHECKED_NCCL_CALLSITES="error")
def one_rank_runs_eagerly():
    """Two groups, a batch of messages, a label, and more calls than a board holds."""
    rank, _ = start()
    other = dist.new_group()
    total, theirs = full(1), full(0)

    def step():
        for _ in range(40):
            dist.all_reduce(total, dist.ReduceOp.MAX, group=other)
        dist.all_reduce(total)
        dist.broadcast(total, 1, group=other)
        ops = [dist.P2POp(dist.isend, total, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    step()
    torch.cuda.synchronize()
    graph = captured(step)
    for turn in range(4):
        with checked_nccl.label(f"turn {turn}"):
            step() if turn == rank else graph.replay()
    assert total.eq(32).all() and theirs.eq(32).all()


@program()
def slow_graph_of_two_groups():
    """A graph's calls are seen to end together, which must not look like a cycle."""
    rank, _ = start()
    other = dist.new_group()
    warm(None, other)
    total = full(1)

    def step():
        dist.all_reduce(total, group=other)
        torch.cuda._sleep(4 * 10**9)
        dist.all_reduce(total)
        dist.all_reduce(total, group=other)

    graph = captured(step)
    step() if rank else graph.replay()
    assert total.eq(8).all()


@program(kind="skipped", suspects=[1], ends=(TOLD, CLEAN), mentions=["replay"], plain="hangs")
def last_replay_skipped():
    rank, _ = start()
    warm()
    total = full(1)
    graph = captured(lambda: dist.all_reduce(total))  # blame
    for _ in range(3 - rank):
        graph.replay()  # blame
    if rank == 0:
        use(total)
    torch.cuda.synchronize()


@program(kind="mismatch", mentions=["call 3", "captured at"], plain="wrong")
def replay_skipped_before_another_call():
    rank, _ = start()
    warm()
    total = full(1)
    graph = captured(lambda: dist.all_reduce(total))  # blame
    for _ in range(2 - rank):
        graph.replay()  # blame
    dist.all_reduce(total[:2])  # blame
    use(total)


@program(ranks=3, kind="mismatch", mentions=["differ in shape"], plain="wrong")
def ranks_replay_different_graphs():
    """Rank 2 shares only a sound group with rank 0, whose graph never runs."""
    rank, _ = start()
    pair, sound = dist.new_group([0, 1]), dist.new_group([0, 2])
    groups = [[pair, sound], [pair], [sound]][rank]
    warm(*groups)
    total = full(1, 8 if rank == 1 else 4)
    graph = captured(lambda: [dist.all_reduce(total, group=group) for group in groups])
    graph.replay()  # blame
    use(total)


if __name__ == "__main__":
    main(globals())
