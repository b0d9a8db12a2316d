"""Calls with awkward views or malformed arguments, for two ranks, on the default device.

What a plain backend does with each (right, wrong or an error) is set against what the checker does.
"""

import functools
import itertools

import torch
import torch.distributed as dist

WORLD = 2
SHAPE = (4, 3, 2, 2)


def owned(rank, part=0):
    return torch.arange(48.0).view(SHAPE) + 100 * rank + 1000 * part


def plain(values):
    return values.clone()


def transposed(values):
    return values.transpose(0, 1).contiguous().transpose(0, 1)


def gapped(values):
    return torch.zeros(*values.shape[:-1], 2 * values.shape[-1])[..., ::2].copy_(values)


def channels_last(values):
    return values.contiguous(memory_format=torch.channels_last)


def blank(view, rows=SHAPE[0]):
    return view(torch.zeros(rows, *SHAPE[1:]))


def stacked(rank):
    return torch.cat([owned(rank, part) for part in range(WORLD)])


def batched(call, *arguments):
    with dist._coalescing_manager():
        call(*arguments)


# Each of these lays out its inputs by `source` and its outputs by `target`. It returns pairs of a
# result and what that should be, and does not wait for a GPU.


def all_reduce(rank, source, target):
    dist.all_reduce(value := source(owned(rank)))
    return [(value, owned(0) + owned(1))]


def all_reduce_coalesced(rank, source, target):
    dist.all_reduce_coalesced(values := [source(owned(rank)), target(owned(rank))])
    return [(value, owned(0) + owned(1)) for value in values]


def broadcast(rank, source, target):
    dist.broadcast(value := (target if rank else source)(owned(rank)), 0)
    return [(value, owned(0))]


def reduce(rank, source, target):
    dist.reduce(value := (source if rank else target)(owned(rank)), 0)
    return [] if rank else [(value, owned(0) + owned(1))]


def all_gather(rank, source, target):
    dist.all_gather(parts := [blank(target) for _ in range(WORLD)], source(owned(rank)))
    return [(part, owned(peer)) for peer, part in enumerate(parts)]


def all_gather_into_tensor(rank, source, target):
    dist.all_gather_into_tensor(whole := blank(target, WORLD * SHAPE[0]), source(owned(rank)))
    return [(whole, torch.cat([owned(0), owned(1)]))]


def all_gather_batched(rank, source, target):
    whole = blank(target, WORLD * SHAPE[0])
    batched(dist.all_gather_into_tensor, whole, source(owned(rank)))
    return [(whole, torch.cat([owned(0), owned(1)]))]


def gather(rank, source, target):
    parts = None if rank else [blank(target) for _ in range(WORLD)]
    dist.gather(source(owned(rank)), parts, 0)
    return [(part, owned(peer)) for peer, part in enumerate(parts or [])]


def scatter(rank, source, target):
    parts = None if rank else [source(owned(peer)) for peer in range(WORLD)]
    dist.scatter(mine := blank(target), parts, 0)
    return [(mine, owned(rank))]


def reduce_scatter(rank, source, target):
    dist.reduce_scatter(mine := blank(target), [source(owned(rank, i)) for i in range(WORLD)])
    return [(mine, owned(0, rank) + owned(1, rank))]


def reduce_scatter_tensor(rank, source, target):
    dist.reduce_scatter_tensor(mine := blank(target), source(stacked(rank)))
    return [(mine, owned(0, rank) + owned(1, rank))]


def reduce_scatter_tensor_per_rank(rank, source, target):
    return reduce_scatter_tensor(rank, target if rank else source, plain)


def all_to_all(rank, source, target):
    parts = [blank(target) for _ in range(WORLD)]
    dist.all_to_all(parts, [source(owned(rank, part)) for part in range(WORLD)])
    return [(part, owned(peer, rank)) for peer, part in enumerate(parts)]


def all_to_all_single(rank, source, target):
    dist.all_to_all_single(whole := blank(target, WORLD * SHAPE[0]), source(stacked(rank)))
    return [(whole, torch.cat([owned(0, rank), owned(1, rank)]))]


CALLS = (
    all_reduce,
    all_reduce_coalesced,
    broadcast,
    reduce,
    all_gather,
    all_gather_into_tensor,
    all_gather_batched,
    gather,
    scatter,
    reduce_scatter,
    reduce_scatter_tensor,
    reduce_scatter_tensor_per_rank,
    all_to_all,
    all_to_all_single,
)


def views(calls, layouts):
    """Each call with each pair of layouts, as a function of the rank."""
    return {
        f"{call.__name__}-{source.__name__}-{target.__name__}": functools.partial(
            call, source=source, target=target
        )
        for call in calls
        for source, target in itertools.product(layouts, repeat=2)
        if call is not all_reduce or source is target
    }


VIEWS = views(CALLS, (plain, transposed, gapped))


def right(results):
    return all(result.equal(expected) for result, expected in results)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def rooted(call, root):
    """Reach the backend with a root that torch's Python layer would stop."""
    return call(dist.group.WORLD, ones(2), root).wait()


Group = dist.ProcessGroup
ARGUMENTS = {
    "broadcast-root": lambda _: rooted(Group.broadcast, 2),
    "reduce-root": lambda _: rooted(Group.reduce, -1),
    "broadcast-sparse": lambda _: dist.broadcast(ones(2).to_sparse(), 0),
    "reduce-sparse": lambda _: dist.reduce(ones(2).to_sparse(), 0),
    "all_reduce-sparse-max": lambda _: dist.all_reduce(ones(2).to_sparse(), dist.ReduceOp.MAX),
    "all_reduce-csr": lambda _: dist.all_reduce(ones(2, 2).to_sparse_csr()),
    "all_reduce-two": lambda _: dist.group.WORLD.allreduce([ones(2), ones(2)]).wait(),
    "all_reduce-two-sizes": lambda _: dist.group.WORLD.allreduce([ones(2), ones(3)]).wait(),
    "all_reduce-int16": lambda _: dist.all_reduce(ones(2, dtype=torch.int16)),
    "all_reduce-float-band": lambda _: dist.all_reduce(ones(2), dist.ReduceOp.BAND),
    "all_reduce-int-avg": lambda _: dist.all_reduce(ones(2).int(), dist.ReduceOp.AVG),
    "coalesced-dtypes": lambda _: dist.group.WORLD.allreduce_coalesced(
        [ones(2), ones(2).int()]
    ).wait(),
    "coalesced-sparse": lambda _: dist.all_reduce_coalesced([ones(2).to_sparse()]),
    "all_gather-short-list": lambda _: dist.all_gather([ones(2)], ones(2)),
    "all_gather-long-list": lambda _: dist.all_gather([ones(2) for _ in range(3)], ones(2)),
    "all_gather-uneven": lambda rank: dist.all_gather([ones(2), ones(3)], ones(2 + rank)),
    "all_gather-reshaped": lambda _: dist.all_gather([ones(4), ones(4)], ones(2, 2)),
    "all_gather-scalar": lambda _: dist.all_gather([ones(1), ones(1)], ones()),
    "all_gather-sparse": lambda _: dist.all_gather([ones(2), ones(2)], ones(2).to_sparse()),
    "into_tensor-size": lambda _: dist.all_gather_into_tensor(ones(6), ones(2)),
    "into_tensor-dtype": lambda _: dist.all_gather_into_tensor(ones(4).int(), ones(2)),
    "into_tensor-stack": lambda _: dist.all_gather_into_tensor(ones(2, 3), ones(3)),
    "into_tensor-flat": lambda _: dist.all_gather_into_tensor(ones(12), ones(2, 3)),
    "into_tensor-columns": lambda _: dist.all_gather_into_tensor(ones(2, 6), ones(2, 3)),
    "into_tensor-scalar": lambda _: dist.all_gather_into_tensor(ones(2), ones()),
    "into_tensor-empty": lambda _: dist.all_gather_into_tensor(ones(0), ones(0)),
    "batched-size": lambda _: batched(dist.all_gather_into_tensor, ones(6), ones(2)),
    "batched-stack": lambda _: batched(dist.all_gather_into_tensor, ones(2, 3), ones(3)),
    "batched-flat": lambda _: batched(dist.all_gather_into_tensor, ones(12), ones(2, 3)),
    "gather-short-list": lambda rank: dist.gather(ones(2), [ones(2)], rank),
    "gather-size": lambda rank: dist.gather(ones(2), [ones(2), ones(3)], rank),
    "scatter-short-list": lambda rank: dist.scatter(ones(2), [ones(2)], rank),
    "scatter-size": lambda rank: dist.scatter(ones(2), [ones(2), ones(3)], rank),
    "reduce_scatter-short-list": lambda _: dist.reduce_scatter(ones(2), [ones(2)]),
    "reduce_scatter-size": lambda _: dist.reduce_scatter(ones(3), [ones(2), ones(2)]),
    "reduce_scatter-uneven": lambda rank: dist.reduce_scatter(ones(2 + rank), [ones(2), ones(3)]),
    "scatter_tensor-size": lambda _: dist.reduce_scatter_tensor(ones(2), ones(6)),
    "scatter_tensor-dtype": lambda _: dist.reduce_scatter_tensor(ones(2).int(), ones(4)),
    "scatter_tensor-stack": lambda _: dist.reduce_scatter_tensor(ones(3), ones(2, 3)),
    "scatter_tensor-flat": lambda _: dist.reduce_scatter_tensor(ones(2, 3), ones(12)),
    "scatter_tensor-flat-output": lambda _: dist.reduce_scatter_tensor(ones(6), ones(4, 3)),
    "all_to_all-short-list": lambda _: dist.all_to_all([ones(2)], [ones(2)]),
    "all_to_all-uneven": lambda rank: dist.all_to_all(
        [ones(2 + rank), ones(2 + rank)], [ones(2), ones(3)]
    ),
    "single-indivisible": lambda _: dist.all_to_all_single(ones(3), ones(3)),
    "single-rows": lambda _: dist.all_to_all_single(ones(3, 2), ones(3, 2)),
    "single-flat": lambda _: dist.all_to_all_single(ones(8), ones(4, 2)),
    "single-size": lambda _: dist.all_to_all_single(ones(6), ones(4)),
    "single-dtype": lambda _: dist.all_to_all_single(ones(4).int(), ones(4)),
    "single-split-sum": lambda _: dist.all_to_all_single(ones(4), ones(4), [2, 2], [2, 3]),
    "single-split-count": lambda _: dist.all_to_all_single(ones(4), ones(4), [4], [4]),
    "send-gapped": lambda rank: dist.isend(ones(4)[::2], 1 - rank),
    "recv-transposed": lambda rank: dist.irecv(ones(2, 3).t(), 1 - rank),
    "send-negative-tag": lambda rank: dist.isend(ones(2), 1 - rank, tag=-1),
    "send-no-such-rank": lambda _: dist.group.WORLD.send([ones(2)], 2, 0),
    "send-to-self": lambda rank: dist.group.WORLD.send([ones(2)], rank, 0),
}
