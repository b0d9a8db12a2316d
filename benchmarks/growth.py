"""Prints how the time of three large jobs grows when they are made ten times as large.

    python benchmarks/growth.py [--repeats N]

Linear cost shows as a ratio of 10 or less, and quadratic cost as one near 100.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from harness import group, on_ranks

import checked_nccl


def tags(count: int, backend: str = "checked_nccl") -> float:
    """Each message has its own tag, and they are sent in the reverse order of their recvs."""
    own, rank = group(backend), dist.get_rank()
    buffers = [torch.ones(1) for _ in range(count)]
    dist.barrier()
    start = time.perf_counter()
    works = [own.recv([buffers[tag]], 1, tag) for tag in range(count * (rank == 0))]
    dist.barrier()
    works += [own.send([buffers[tag]], 0, tag) for tag in reversed(range(count * (rank == 1)))]
    for work in works:
        work.wait()
    return time.perf_counter() - start


def _until_mismatch(action: Callable[[], Any]) -> float:
    dist.barrier()
    start = time.perf_counter()
    try:
        action()
    except checked_nccl.CollectiveError as error:
        if error.report["kind"] == "mismatch" and not error.report["absent"]:
            return time.perf_counter() - start
        raise
    raise AssertionError("there was no report")


def queued(count: int) -> float:
    """Rank 0 has queued the calls. Rank 1 then makes another one, and all of them fail."""
    own, value = group("checked_nccl"), torch.ones(1 + dist.get_rank())
    works = [own.allreduce([value]) for _ in range(count * (dist.get_rank() == 0))]
    return _until_mismatch(lambda: (works[-1] if works else own.allreduce([value])).wait())


def long_list(count: int) -> float:
    own, tensors = group("checked_nccl"), [torch.ones(1, 1, 2) for _ in range(count)]
    tensors[count // 2] = torch.ones(2 + dist.get_rank())
    return _until_mismatch(lambda: own.allreduce_coalesced(tensors).wait())


JOBS: dict[str, tuple[Callable[[int], float], int]] = {
    "matching messages by tag": (tags, 2_000),
    "the same on plain Gloo": (functools.partial(tags, backend="gloo"), 2_000),
    "failing queued calls": (queued, 10_000),
    "a mismatch in a list of tensors": (long_list, 5_000),
}


def measure(job: Callable[[int], float], count: int, repeats: int) -> list[float]:
    pairs = [(job(count), job(10 * count)) for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Time large jobs at two sizes.")
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(f"torch {torch.__version__}, {os.cpu_count()} cores; median seconds of {repeats}\n")
    print("| job | size | time | at ten times the size | ratio |\n|---|---|---|---|---|")
    for name, (job, count) in JOBS.items():
        small, large = on_ranks(functools.partial(measure, job, count, repeats))
        print(f"| {name} | {count:,} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |")


if __name__ == "__main__":
    main()
