"""Makes odd calls on plain NCCL and under the checker, on two ranks, and saves what became of each.

PART names the table of calls, and SHARE, as "1/3", the part of it to make.
"""

import json
import os
import time
import warnings
from pathlib import Path

import odd_calls as odd
import torch
import torch.distributed as dist
from job import start
from odd_calls import SHAPE, WORLD, batched, blank, ones, owned, plain

import checked_nccl
from gpu.programs.common import NEW_BACKEND


def uneven(rank, part=0, *, of):
    return owned(rank, part)[: SHAPE[0] - of]


def all_gather_uneven(rank, source, target):
    parts = [blank(target, SHAPE[0] - peer) for peer in range(WORLD)]
    dist.all_gather(parts, source(uneven(rank, of=rank)))
    return [(part, uneven(peer, of=peer)) for peer, part in enumerate(parts)]


def all_gather_mixed_list(rank, source, target):
    dist.all_gather(parts := [blank(source), blank(target)], (source, target)[rank](owned(rank)))
    return [(part, owned(peer)) for peer, part in enumerate(parts)]


def reduce_scatter_uneven(rank, source, target):
    parts = [source(uneven(rank, part, of=part)) for part in range(WORLD)]
    dist.reduce_scatter(mine := blank(target, SHAPE[0] - rank), parts)
    return [(mine, uneven(0, rank, of=rank) + uneven(1, rank, of=rank))]


def reduce_scatter_mixed_list(rank, source, target):
    parts = [source(owned(rank, 0)), target(owned(rank, 1))]
    dist.reduce_scatter(mine := blank((source, target)[rank]), parts)
    return [(mine, owned(0, rank) + owned(1, rank))]


def reduce_scatter_batched(rank, source, target):
    batched(dist.reduce_scatter_tensor, mine := blank(target), source(odd.stacked(rank)))
    return [(mine, owned(0, rank) + owned(1, rank))]


def all_to_all_split(rank, source, target):
    whole, rows = blank(target, WORLD * SHAPE[0]), [SHAPE[0]] * WORLD
    dist.all_to_all_single(whole, source(odd.stacked(rank)), rows, rows)
    return [(whole, torch.cat([owned(0, rank), owned(1, rank)]))]


def send(rank, source, target):
    (dist.recv if rank else dist.send)(value := (target if rank else source)(owned(rank)), 1 - rank)
    return [(value, owned(0))]


def on_rank_1(call):
    """Rank 0 has plain tensors."""

    def lopsided(rank, source, target):
        return call(rank, *((source, target) if rank else (plain, plain)))

    lopsided.__name__ = f"{call.__name__}_on_rank_1"
    return lopsided


def mixed(first, second):
    return lambda rank: (second if rank else first)(rank, plain, plain)


def all_gather_aliased(rank, source, target):
    """Every output is one tensor, which ends with one of the inputs."""
    dist.all_gather([part := blank(target)] * WORLD, source(owned(0)))
    return [(part, owned(0))]


def all_gather_like_rank_0(rank, source, target):
    dist.all_gather(parts := [blank(target) for _ in range(WORLD)], source(owned(0)))
    return [(part, owned(0)) for part in parts]


LISTS = (all_gather_uneven, all_gather_mixed_list, reduce_scatter_uneven, reduce_scatter_mixed_list)
CALLS = (*odd.CALLS, *LISTS, all_gather_aliased, reduce_scatter_batched, all_to_all_split, send)
GATHERS = (odd.all_gather, odd.all_gather_into_tensor, odd.all_gather_batched)
SCATTERS = (odd.reduce_scatter, odd.reduce_scatter_tensor, reduce_scatter_batched)
LOPSIDED = [
    on_rank_1(call) for call in (*GATHERS, *SCATTERS, odd.all_to_all, odd.all_to_all_single)
]

FORMS = {
    f"{first.__name__}-against-{second.__name__}": mixed(first, second)
    for family in (GATHERS, SCATTERS, (all_gather_aliased, all_gather_like_rank_0))
    for first in family
    for second in family
}
VIEWS = (
    odd.views(CALLS, (plain, odd.transposed, odd.gapped, odd.channels_last))
    | odd.views(LOPSIDED, (plain, odd.channels_last))
    | FORMS
)


ARGUMENTS = {
    name: call
    for name, call in odd.ARGUMENTS.items()
    if "sparse" not in name and "csr" not in name and not name.startswith(("send", "recv"))
} | {
    "all_gather-small-outputs": lambda _: dist.all_gather([ones(2), ones(2)], ones(3)),
    "all_gather-large-outputs": lambda _: dist.all_gather([ones(3), ones(3)], ones(2)),
    "all_gather-dtype": lambda _: dist.group.WORLD.allgather(
        [[ones(2).int(), ones(2).int()]], [ones(2)]
    ).wait(),
    "reduce_scatter-long-list": lambda _: dist.reduce_scatter(ones(2), [ones(2)] * 3),
    "reduce_scatter-small-output": lambda _: dist.reduce_scatter(ones(1), [ones(2), ones(2)]),
    "reduce_scatter-dtype": lambda _: dist.group.WORLD.reduce_scatter(
        [ones(2)], [[ones(2).int(), ones(2).int()]]
    ).wait(),
    "batched-dtype": lambda _: batched(dist.all_gather_into_tensor, ones(4).int(), ones(2)),
    "batched-scatter-size": lambda _: batched(dist.reduce_scatter_tensor, ones(2), ones(6)),
    "batched-scatter-dtype": lambda _: batched(dist.reduce_scatter_tensor, ones(2).int(), ones(4)),
    "single-scalar": lambda _: dist.all_to_all_single(ones(), ones()),
    "single-split-short": lambda _: dist.all_to_all_single(ones(5), ones(5), [2, 2], [2, 2]),
    "single-one-split": lambda _: dist.all_to_all_single(ones(4), ones(4), [2, 2]),
    "single-empty": lambda _: dist.all_to_all_single(ones(0), ones(0)),
    "recv-any-source": lambda _: dist.irecv(ones(2)),
}
if NEW_BACKEND:  # The old one hangs, or refuses inside a batch of its own that then stays open.
    ARGUMENTS["send-no-such-rank"] = odd.ARGUMENTS["send-no-such-rank"]
    ARGUMENTS["all_to_all-long-list"] = lambda _: dist.all_to_all([ones(2)] * 3, [ones(2)] * 3)
    ARGUMENTS["all_gather-place"] = lambda _: dist.all_gather([ones(2), ones(3)], ones(4))
    ARGUMENTS["reduce_scatter-place"] = lambda _: dist.reduce_scatter(ones(4), [ones(2), ones(3)])
TABLES = {"views": VIEWS, "arguments": ARGUMENTS}


class Contender:
    """Makes calls in a group of one backend, which it replaces whenever one has spoilt it."""

    def __init__(self, backend, judge):
        self.backend, self.judge, self.group = backend, judge, None

    def exchange(self, own):
        with torch.device("cpu"):
            dist.all_gather_object(both := [None] * WORLD, own, group=self.judge)
        return both

    def connect(self):
        """So that no later call blocks its thread."""
        self.group = dist.new_group(backend=self.backend)
        dist.all_reduce(ones(1), group=self.group)
        dist.all_to_all_single(ones(2), ones(2), group=self.group)
        (dist.recv if dist.get_rank() else dist.send)(ones(1), 1 - dist.get_rank(), self.group)
        torch.cuda.synchronize()

    def outcome(self, call):
        if self.group is None:
            self.connect()
        default, dist.group.WORLD = dist.group.WORLD, self.group
        counted = checked_nccl.stats()["calls"]
        try:
            results, own = call(dist.get_rank()), "ran"
        except checked_nccl.CollectiveError:
            own = "stopped"
        except (RuntimeError, ValueError, TypeError, IndexError):
            own = "refused"
        finally:
            dist.group.WORLD = default
        if own == "ran" and self.backend != "nccl" and checked_nccl.stats()["calls"] == counted:
            own = "uncounted"
        both = self.exchange(own)
        if both == ["ran", "ran"]:
            both = self.exchange(self.judged(results))
        if set(both) - {"right", "wrong", "accepted"} and both != ["refused", "refused"]:
            self.discard()
        return next(word for word in WORST_FIRST if word in both)

    def judged(self, results):
        done, limit = torch.cuda.current_stream().record_event(), time.monotonic() + HANG_S
        while not done.query() and time.monotonic() < limit:
            time.sleep(0.001)
        try:  # A message is checked behind its launch.
            done.query() and dist.all_reduce(ones(1), group=self.group)
        except checked_nccl.CollectiveError:
            return "stopped"
        if not done.query():
            return "hung"
        if not isinstance(results, list):
            return "accepted"
        return "right" if odd.right(results) else "wrong"

    def discard(self):
        dist.distributed_c10d._abort_process_group(self.group)
        self.group = None
        torch.cuda.synchronize()


HANG_S = 4
WORST_FIRST = ("uncounted", "refused", "stopped", "hung", "wrong", "accepted", "right")

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rank, _ = start()
    judge = dist.new_group(backend="gloo")
    contenders = [Contender(backend, judge) for backend in ("nccl", "checked_nccl")]
    share, shares = map(int, os.environ["SHARE"].split("/"))
    seen = {}
    for name, call in list(TABLES[os.environ["PART"]].items())[share::shares]:
        seen[name] = [contender.outcome(call) for contender in contenders]
        print(name, *seen[name])
    Path(f"seen{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
