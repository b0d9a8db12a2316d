"""Runs a function on several ranks, and times contenders against each other."""

import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import checked_nccl

Result = TypeVar("Result")
Action = Callable[[], object]

LIMIT_S = 900


def _rank_main(
    program: Callable[[], Any],
    place: tuple[int, int, int],
    folder: str,
    world: str,
    settings: dict[str, str],
    results: Connection,
) -> None:
    rank, ranks, hosts = place
    os.dup2(os.open(Path(folder, "log"), os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(settings, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ["CHECKED_NCCL_HOST_ID"] = str(rank * hosts // ranks)
    torch.set_num_threads(1)
    dist.init_process_group(world, Path(folder, "store").as_uri(), None, ranks, rank)
    result = program()
    dist.barrier()
    if rank == 0:
        results.send(result)
    dist.destroy_process_group()


def on_ranks(
    program: Callable[[], Result],
    ranks: int = 2,
    hosts: int = 1,
    world: str = "gloo",
    limit_s: float = LIMIT_S,
    **settings: str,
) -> Result:
    """Return what rank 0 does. The default group, on `world`, serves to keep them in step."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        log = Path(folder, "log")
        log.touch()
        ends = []
        for rank in range(ranks):
            arguments = (program, (rank, ranks, hosts), folder, world, settings, writer)
            process = context.Process(target=_rank_main, args=arguments)
            process.start()
            ends.append(process.sentinel)
            stack.callback(process.join)
            stack.callback(process.kill)
            stack.callback(process.join, 10)
        # A rank ends only after the last barrier, unless it has failed.
        wait([reader, *ends], limit_s)
        if reader.poll(1):
            result: Result = reader.recv()
            return result
        raise SystemExit(f"a benchmark failed:\n{log.read_text()}")


def group(backend: str) -> Any:
    """A new group of all ranks."""
    if backend.endswith("fake"):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  It registers itself.

        checked_nccl.register("checked_fake", cpu="fake")
    return dist.new_group(backend=backend)


def _batch(action: Action, calls: int, prepare: Action, finish: Action, depth: int) -> float:
    if depth > 0:
        return _batch(action, calls, prepare, finish, depth - 1)
    dist.barrier()
    action()  # The ranks leave a barrier at different times.
    finish()
    prepare()
    start = time.perf_counter()
    for _ in range(calls):
        action()
    finish()
    # A job runs at the pace of its slowest rank, also over a backend that does not couple them.
    seconds = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item() / calls


class Race:
    """Times contenders in turns, in a shuffled order, so that all see the same machine."""

    def __init__(
        self,
        contenders: dict[str, Action],
        calls: int,
        rounds: int,
        finish: Action = lambda: None,
        prepare: Action = lambda: None,
        depth: int = 0,
    ) -> None:
        """A turn's time includes `finish`, and leaves out `prepare`."""
        self.times: dict[str, list[float]] = {name: [] for name in contenders}
        order = random.Random(0)
        for turn in range(-1, rounds):
            for name in order.sample(list(contenders), len(contenders)):
                # With the harness's own, a call has at least 30 Python frames above it.
                seconds = _batch(contenders[name], calls, prepare, finish, 22 + depth)
                self.times[name] += [seconds] * (turn >= 0)

    def median(self, name: str) -> float:
        return statistics.median(self.times[name])

    def ratios(self, name: str, base: str) -> list[float]:
        return [a / b for a, b in zip(self.times[name], self.times[base], strict=True)]

    def ratio(self, name: str, base: str) -> str:
        """The median of the rounds' ratios, with the middle half of them."""
        low, middle, high = statistics.quantiles(self.ratios(name, base), method="inclusive")
        return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def memory_kib(field: str) -> int:
    """A line of /proc/self/status: RssAnon, VmRSS or VmHWM."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
