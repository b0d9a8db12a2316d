"""Seeded random collectives, each made under the checker and on the plain backend, bit for bit."""

import random

import torch
import torch.distributed as dist
from job import DEVICE, finish, start

rank, world = start()
on_gpu = DEVICE == "cuda"
plain = dist.new_group(backend="nccl" if on_gpu else "gloo")
Op = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def draw(seed, group):
    common = random.Random(seed)
    dtype = common.choice(FLOATS + INTEGERS)
    shape = [common.choice([0, 1, 2, 3, 5, 17, 40]) for _ in range(common.randint(1, 3))]
    bitwise = [] if on_gpu else [Op.BAND, Op.BOR, Op.BXOR]
    extra = [Op.AVG] if dtype in FLOATS else bitwise
    op = common.choice([Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *extra])
    root = common.randrange(world)
    splits = [[common.randint(0, 3) for _ in range(world)] for _ in range(world)]
    own = torch.Generator("cpu").manual_seed(seed * world + rank)

    def make(rows=shape[0]):
        return (50 * torch.randn(rows, *shape[1:], generator=own, device="cpu")).to(DEVICE, dtype)

    one, many, whole = make(), [make() for _ in range(world)], make(world * shape[0])
    sends, recvs = splits[rank], [row[rank] for row in splits]
    routed = make(sum(recvs))
    mine = many if rank == root else None
    parts = [make(rows) for rows in recvs]
    uneven = [make(rows + 1) for rows in splits[0]]
    lists = [
        (dist.all_to_all, (parts, [make(rows) for rows in sends])),
        (dist.all_gather, (uneven, make(splits[0][rank] + 1))),
        (dist.reduce_scatter, (uneven[rank], [make(rows + 1) for rows in splits[0]], op)),
    ]
    function, arguments = common.choice(
        [
            (dist.all_reduce, (one, op)),
            (dist.all_reduce_coalesced, (many, op)),
            (dist.broadcast, (one, root)),
            (dist.reduce, (one, root, op)),
            (dist.all_gather, (many, one)),
            (dist.all_gather_into_tensor, (whole, one)),
            (dist.gather, (one, mine, root)),
            (dist.scatter, (one, mine, root)),
            (dist.reduce_scatter, (one, many, op)),
            (dist.reduce_scatter_tensor, (one, whole, op)),
            (dist.all_to_all_single, (routed, make(sum(sends)), recvs, sends)),
            *(lists if on_gpu else []),
        ]
    )
    work = function(*arguments, group=group, async_op=common.random() < 0.5)
    return function.__name__, work, [one, *many, whole, routed, *parts, *uneven]


seen = set()
for batch in range(0, 400, 8):
    drawn = [(draw(seed, None), draw(seed, plain)) for seed in range(batch, batch + 8)]
    for (name, work, got), (_, plain_work, expected) in drawn:
        for pending in (work, plain_work):
            if pending is not None:
                pending.wait()
        for a, b in zip(got, expected, strict=True):
            assert a.flatten().view(torch.uint8).equal(b.flatten().view(torch.uint8)), name
        seen.add(name)
assert len(seen) == 11 + on_gpu
finish()
