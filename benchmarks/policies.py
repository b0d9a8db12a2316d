"""Prints what each launch policy costs the host, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

python benchmarks/policies.py [--quick] [--device cuda]

On the CPU the backend is torch's do-nothing one, so that all else shows. With CUDA it is NCCL,
behind a stream that stands still.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from harness import Action, Race, duration, group, on_ranks
from overhead import Plan, in_detail, replicated, sharded
from torch import nn

import checked_nccl

CALLS = 40
SETUPS = [(policy, hosts) for policy in ("gate", "predict") for hosts in (1, 2)]


@dataclass(frozen=True)
class Workload:
    title: str
    make: Callable[[Any, str], Action]
    steps: int = 25
    """In a turn."""
    depth: int = 0
    """Python frames above the harness's 30."""
    in_detail: bool = True


def all_reduces(shapes: int, pause_s: float = 0) -> Callable[[Any, str], Action]:
    def make(ranks: Any, device: str) -> Action:
        tensors = [torch.zeros(4 + index % shapes, device=device) for index in range(CALLS)]
        pause_at = 10 + 20 * dist.get_rank() if pause_s else None

        def step() -> None:
            for index, tensor in enumerate(tensors):
                if index == pause_at:
                    time.sleep(pause_s)
                dist.all_reduce(tensor, group=ranks)

        return step

    return make


def training(wrap: Callable[[nn.Module, Any, str], nn.Module]) -> Callable[[Any, str], Action]:
    """The layers are tiny, so that the calls are as large a share as they can be."""

    def make(ranks: Any, device: str) -> Action:
        layers = [layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.ReLU())]
        model = wrap(nn.Sequential(*layers).to(device), ranks, device)
        batch = torch.rand(2, 16, device=device)
        return lambda: model(batch).sum().backward()

    return make


def in_small_buckets(model: nn.Module, ranks: Any, device: str) -> nn.Module:
    # DDP needs a result, which the do-nothing backend leaves out where it is written in Python.
    backend = ranks._get_backend(torch.device(device))
    if hasattr(backend, "_uniform_ranks"):
        type(getattr(backend, "inner", backend))._uniform_ranks = lambda _: True
    return replicated(model, ranks, device, bucket_mib=0.001)


ON_CPU = [
    Workload(f"{CALLS} all_reduces of seven shapes", all_reduces(7)),
    Workload("the same, and each rank pauses for 2 ms", all_reduces(7, 0.002)),
    Workload("of one shape", all_reduces(1)),
    Workload("of seven shapes, under 150 frames", all_reduces(7), depth=120),
    Workload(
        "DDP, with a bucket for each of 16 layers",
        training(in_small_buckets),
        in_detail=False,
    ),
    Workload("FSDP2, with 16 layers", training(sharded), steps=3),
]
ON_GPU = [Workload(f"{CALLS} CUDA all_reduces of seven shapes", all_reduces(7), steps=3)]


def detailed(backend: str) -> Any:
    """By itself, DETAIL wraps only torch's real backends. It needs them to count their calls."""

    def wrap(store: dist.Store, rank: int, size: int, timeout: Any) -> Any:
        return dist.distributed_c10d._create_process_group_wrapper(
            inner, "detail", store, rank, size, timeout
        )

    if backend != "fake":
        return in_detail(lambda: group(backend))
    inner = group(backend)._get_backend(torch.device("cpu"))
    type(inner)._get_sequence_number_for_group = lambda _: 0
    dist.Backend.register_backend("detailed", wrap, devices=["cpu"])
    return group("detailed")


def counts() -> torch.Tensor:
    stats = checked_nccl.stats()
    return torch.tensor([stats["predicted_calls"], stats["calls"]], dtype=torch.float64)


def race(workload: Workload, plan: Plan, detail: bool) -> tuple[float, str, float]:
    """The time of a plain step, the ratio to it, and the share of calls that were predicted."""
    synchronize = plan.prepare()

    def hold_stream() -> None:
        synchronize()
        if plan.device == "cuda":
            torch.cuda._sleep(10**8)

    plain, checked = ("nccl", "checked_nccl") if plan.device == "cuda" else ("fake", "checked_fake")
    groups = {"plain": group(plain), "other": detailed(plain) if detail else group(checked)}
    actions = {name: workload.make(ranks, plan.device) for name, ranks in groups.items()}
    for _ in range(3):
        for action in actions.values():
            action()
    before = None if detail else counts()
    steps, rounds = (1, 9) if detail else (workload.steps, 41)
    times = Race(actions, steps, plan.rounds(rounds), prepare=hold_stream, depth=workload.depth)
    predicted, calls = (0, 1) if before is None else (counts() - before).tolist()
    synchronize()
    return times.median("plain"), times.ratio("other", "plain"), predicted / calls


def row(workload: Workload, plan: Plan) -> str:
    results = [
        on_ranks(functools.partial(race, workload, plan, False), 2, hosts, CHECKED_NCCL_LAUNCH=name)
        for name, hosts in SETUPS
    ]
    cells = [duration(statistics.median(plain for plain, _, _ in results))]
    cells += [ratio for _, ratio, _ in results]
    # A do-nothing backend that is C++, as on torch 2.11, cannot be taught to count.
    detail = workload.in_detail and (plan.device == "cuda" or hasattr(dist, "BackendBase"))
    cells += [on_ranks(lambda: race(workload, plan, True))[1] if detail else ""]
    share = min(share for _, _, share in results[2:])
    return f"| {workload.title} | {' | '.join(cells)} | {share:.1%} |"


def time_to_report() -> float:
    """Rank 1 leaves the routine when rank 0 has run on for a thousand calls."""
    ranks, tensor = group("checked_fake"), torch.zeros(4)
    for _ in range(100 if dist.get_rank() else 1100):
        dist.all_reduce(tensor, group=ranks)
    dist.barrier()
    start = time.perf_counter()
    with contextlib.suppress(checked_nccl.CollectiveError):
        dist.all_reduce(torch.zeros(5), group=ranks)
        raise SystemExit("the mismatch was let through")
    seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure what the launch policies cost.")
    parser.add_argument("--quick", action="store_true", help="too few rounds to trust")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    given = parser.parse_args()
    plan = Plan(given.quick, given.device)
    print(f"torch {torch.__version__}, two ranks. Ratios are medians (middle half).\n")
    names = [f"`{name}`, {'one host' if hosts == 1 else 'two hosts'}" for name, hosts in SETUPS]
    print(f"| a step | plain | {' | '.join(names)} | DETAIL | predicted |\n{'|---' * 8}|")
    for workload in ON_GPU if plan.device == "cuda" else ON_CPU:
        print(row(workload, plan), flush=True)
    if plan.device == "cpu":
        times = [
            on_ranks(time_to_report, 2, hosts, CHECKED_NCCL_LAUNCH="predict")
            for hosts in (1, 2) * plan.rounds(5)
        ]
        print(f"\nUnder `predict`, a mismatch was raised on both ranks within {max(times):.2f} s.")


if __name__ == "__main__":
    main()
